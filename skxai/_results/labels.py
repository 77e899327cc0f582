"""The result of looking for wrong labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.rows import is_frame, take
from .._utils.typing import Array, Rows
from . import display
from .base import Result
from .drawing import OPPOSES, Group, Line, View, axes, draw, write

_MAX_ROWS_PRINTED = 10


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class LabelIssues(Result):
    """The training rows whose labels are worth reviewing, likeliest first.

    Attributes
    ----------
    indices : ndarray of shape (n_issues,)
        The rows to review, as positions in the data given to `fit`.
    labels, suggested : ndarray of shape (n_issues,)
        Their labels as given, and the likeliest other class, or a regressor's value.
    probabilities : ndarray of shape (n_training_rows,)
        The probability that each training row's label is wrong. Their sum estimates
        the number of wrong labels, counting those that cannot be singled out.
    source : str
        The predictions by which the labels were judged.
    """

    indices: Array
    labels: Array
    suggested: Array
    probabilities: Array
    source: str
    # Only the listed rows are kept, so that sharing a result shares no others.
    _rows: Rows
    #: A table's columns, from the one that matters most.
    _ranking: Iterable[str]

    @classmethod
    def _from_training(cls, X: Rows, indices: Array, **fields: Any) -> "LabelIssues":
        rows = take(X, indices)
        if len(indices):
            rows = display.materialise(rows)
        elif not is_frame(rows):
            rows = np.empty((0, 0))
        return cls(indices=indices, _rows=rows, **fields)

    def __len__(self) -> int:
        return len(self.indices)

    def _names(self) -> Sequence[Any]:
        return display.row_names(self._rows) or self.indices.tolist()

    def to_frame(self) -> Any:
        """Return a pandas table with one line for each row to review.

        Its columns are ``row`` (a pandas index label, or else a position), ``label``,
        ``suggested`` and ``probability``, then the row's own columns or text.
        """
        pd = require("pandas", extra="plot")
        table = pd.DataFrame(
            {
                "row": self._names(),
                "label": self.labels,
                "suggested": self.suggested,
                "probability": self.probabilities[self.indices],
            }
        )
        return display.with_raw_columns(table, self._rows, np.arange(len(self)))

    def _lines(self, places: Array) -> list[Line]:
        names, chances = self._names(), self.probabilities[self.indices]
        return [
            Line(
                f"row {display.cell(names[place], 20)}",
                " → ".join(
                    display.cell(labels[place], 20)
                    for labels in (self.labels, self.suggested)
                ),
                display.percent(chances[place]),
                chances[place],
                OPPOSES,
                position,
            )
            for position, place in enumerate(places)
        ]

    def plot(
        self,
        issues: int | slice | Sequence[int] = 22,
        *,
        columns: Sequence[str] | None = None,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the rows as images, table rows or text, with the suggested labels.

        Parameters
        ----------
        issues : int, slice or sequence of int, default=22
            How many of the first to draw, or their places in `indices`.
        columns : sequence of str, optional
            A table's columns to show. By default, as many of the most important as fit.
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
        chosen: Any = slice(issues) if isinstance(issues, int | np.integer) else issues
        places = np.arange(len(self))[chosen]
        if not len(places):
            ax = axes(ax, 6, 0.6)
            write(ax, 0.5, 0.5, self._count(), ha="center")
            ax.set_axis_off()
            return ax
        return draw(
            [Group(self._lines(places))],
            [take(self._rows, places)],
            View(columns, image_shape, channel_axis, self._ranking),
            "wrong",
            f"{self._count()}: label → suggestion, and the chance that it is wrong",
            ax,
        )

    def _count(self) -> str:
        return f"{len(self):,} of {len(self.probabilities):,} labels to review"

    def _title(self) -> str:
        shown = f", the first {_MAX_ROWS_PRINTED} shown" * (
            len(self) > _MAX_ROWS_PRINTED
        )
        return (
            f"{type(self).__name__}: {self._count()}{shown}. Expected wrong in all: "
            f"{self.probabilities.sum():,.0f}, by {self.source}."
        )

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        if not len(self):
            return
        places = np.arange(min(len(self), _MAX_ROWS_PRINTED))
        content = display.summaries(take(self._rows, places), width, self._ranking)
        yield [["", "label → suggested", "wrong", ""]] + [
            [line.name, line.label, line.score_text, text]
            for line, text in zip(self._lines(places), content, strict=True)
        ]
