"""The result of testing new rows against the training set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.pickling import Storable
from .._utils.rows import take
from .._utils.typing import Array, Rows
from . import display
from .drawing import OPPOSES, SUPPORTS, Group, Line, View, draw
from .markup import html_table, html_text, text_table

# A column is named in the headline from this many standard errors.
_CLEAR_SHIFT, _COLUMNS_NAMED = 4, 3
_LEVEL = 0.05


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GoodnessOfFit(Storable):
    """Whether some rows and their labels are like the training set, and which are not.

    Some rows always come first. They mean something only where the p-value is small.
    The fields about labels are None if there were none.

    Attributes
    ----------
    inputs_pvalue : float
        Small if the rows do not come from the distribution of the training rows.
    labels_pvalue : float or None
        Small if the labels follow their rows neither as the training labels do, nor as
        the model says.
    calibration_pvalue : float or None
        Small if the labels do not follow the model's probabilities. On enough clean
        rows, that is so of any real model.
    inputs_indices, labels_indices : ndarray of shape (top_k,)
        The rows most responsible, as positions in `X`, highest score first.
    inputs_scores : ndarray of shape (n_rows,)
        How far each row lies in the direction of the shift, in standard deviations.
    labels_scores : ndarray of shape (n_rows,) or None
        ``1 - p(y | x)`` under the model.
    columns : dict
        The ten columns that shifted most, and by how many standard errors. Chance
        alone gives up to about 4.
    """

    inputs_pvalue: float
    labels_pvalue: float | None = None
    calibration_pvalue: float | None = None
    inputs_indices: Array
    labels_indices: Array | None = None
    inputs_scores: Array
    labels_scores: Array | None = None
    columns: dict[str, float]
    # Only the rows that are shown are kept, so that sharing a result shares no others.
    _positions: Array
    _rows: Rows
    _row_labels: Array | None

    @classmethod
    def _from_rows(
        cls, X: Rows, y: Array | None, k: int, **fields: Any
    ) -> "GoodnessOfFit":
        tops: dict[str, Any] = {
            f"{test}_indices": np.argsort(-fields[f"{test}_scores"], kind="stable")[:k]
            for test in ("inputs", "labels")
            if f"{test}_scores" in fields
        }
        positions = np.unique(list(tops.values()))
        return cls(
            _positions=positions,
            _rows=display.materialise(take(X, positions)),
            _row_labels=None if y is None else y[positions],
            **fields | tops,
        )

    def _tests(self) -> Iterator[tuple[str, float, Array, Array]]:
        """Yield each test's name and p-value, and its rows' slots and scores."""
        for test in "inputs", "labels":
            if (indices := getattr(self, f"{test}_indices")) is not None:
                scores = getattr(self, f"{test}_scores")[indices]
                slots = self._positions.searchsorted(indices)
                yield test, getattr(self, f"{test}_pvalue"), slots, scores

    def _names(self) -> Sequence[Any]:
        return display.row_names(self._rows) or self._positions.tolist()

    def to_frame(self) -> Any:
        """Return a pandas table of the rows most responsible.

        Its columns are the ``test`` (``"inputs"`` or ``"labels"``) and its ``pvalue``,
        then ``rank``, ``score``, ``row`` (a pandas index label, or else a position),
        any ``label``, and the row's own columns or text.
        """
        pd, names = require("pandas", extra="plot"), self._names()
        table = pd.DataFrame(
            [
                (test, p, rank, score, names[slot], slot)
                for test, p, slots, scores in self._tests()
                for rank, (slot, score) in enumerate(zip(slots, scores, strict=True), 1)
            ],
            columns=["test", "pvalue", "rank", "score", "row", "slot"],
        )
        slots = table.pop("slot").to_numpy()
        if self._row_labels is not None:
            table["label"] = self._row_labels[slots]
        return display.with_raw_columns(table, self._rows, slots)

    def _shifted(self) -> list[str]:
        """Name the columns that clearly shifted, if the rows are shown by column."""
        shown = display.columns(self._rows) if self.inputs_pvalue <= _LEVEL else {}
        return [c for c, z in self.columns.items() if z > _CLEAR_SHIFT and c in shown]

    def _groups(self) -> list[Group]:
        names, labels, groups = self._names(), self._row_labels, []
        for test, p, slots, scores in self._tests():
            heading = f"{test.capitalize()}: p = {p:.2g}"
            if test == "inputs" and (shifted := self._shifted()):
                named = (display.cell(name, 20) for name in shifted[:_COLUMNS_NAMED])
                heading += f", most in {', '.join(named)}"
            lines = [
                Line(
                    f"row {display.cell(names[slot], 20)}",
                    "" if labels is None else display.cell(labels[slot], 20),
                    f"{score:.3g}",
                    max(score, 0),
                    OPPOSES if p <= _LEVEL else SUPPORTS,
                    slot,
                )
                for slot, score in zip(slots.tolist(), scores.tolist(), strict=True)
            ]
            groups.append(Group(lines, heading))
        return groups

    def plot(
        self,
        *,
        columns: Sequence[str] | None = None,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the rows most responsible, as images, table rows or text.

        Parameters
        ----------
        columns : sequence of str, optional
            A table's columns to show. By default as many as fit, shifted ones first.
        image_shape : tuple of int, optional
            The shape of one image, where images are held as flat rows.
        channel_axis : {0, -1}, optional
            The axis of one image that holds its channels, if that is ambiguous.
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure of a fitting size.

        Returns
        -------
        matplotlib.axes.Axes
        """
        view = View(columns, image_shape, channel_axis, self._shifted())
        return draw(self._groups(), [self._rows], view, "score", self._title(), ax)

    def _title(self) -> str:
        n = len(self.inputs_scores)
        return f"GoodnessOfFit of {n:,} row{'s' * (n > 1)}, and those most responsible."

    def _tables(self, width: int) -> Iterator[tuple[str, list[list[str]]]]:
        content = display.summaries(self._rows, width, self._shifted())
        for lines, heading, _ in self._groups():
            cells = [
                [x.name, x.label, x.score_text, content[x.position]] for x in lines
            ]
            yield heading, [["", "label" * bool(lines[0].label), "score", ""], *cells]

    def __repr__(self) -> str:
        tables = ([heading, *text_table(cells)] for heading, cells in self._tables(60))
        return "\n".join([self._title(), *map("\n".join, tables)])

    def _repr_html_(self) -> str:
        tables = (
            html_text(h, "p") + html_table(cells) for h, cells in self._tables(160)
        )
        return f"<div>{html_text(self._title(), 'p')}{''.join(tables)}</div>"
