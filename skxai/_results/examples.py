"""The result of explaining predictions by training rows."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._utils.optional import require
from .._utils.rows import take
from .._utils.typing import Array, Rows
from . import display
from .base import QueryResult
from .drawing import NEUTRAL, OPPOSES, SUPPORTS, Group, Line, View, draw

_NO_SUPPORT = "no training row supports this prediction"


class _Entry(NamedTuple):
    """One training row in the explanation of one query."""

    role: str
    rank: int
    score: float
    #: Position among the retrieved rows.
    slot: int


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ExampleExplanation(QueryResult):
    """The training rows behind each of some predictions.

    A positive score always means that the row supports the prediction. The arrays
    are rectangular, so they hold rows of the wrong sign when too few have the right
    one. The table, the plot and the printed forms leave those out.

    Attributes
    ----------
    indices, scores : ndarray of shape (n_queries, top_k)
        The highest-scoring rows, strongest first, as positions in the data given
        to `fit`, and their scores.
    opposing_indices, opposing_scores : ndarray of shape (n_queries, top_k) or None
        The lowest-scoring rows, most negative first, where the method has them.
    labels : ndarray of shape (n_queries,)
        The class, or a regressor's value, that is explained.
    units : str
        What a score measures.
    queries : array-like
        The rows that were explained.
    """

    indices: Array
    scores: Array
    labels: Array
    opposing_indices: Array | None = None
    opposing_scores: Array | None = None
    units: str
    queries: Rows
    # Only the retrieved rows are kept, so that sharing a result shares no others.
    _positions: Array
    _rows: Rows
    _row_labels: Array

    @classmethod
    def _from_training(cls, X: Rows, y: Array, **fields: Any) -> "ExampleExplanation":
        found = [fields["indices"], fields.get("opposing_indices", fields["indices"])]
        positions = np.unique(found)
        rows = display.materialise(take(X, positions))
        return cls(_positions=positions, _rows=rows, _row_labels=y[positions], **fields)

    def _entries(self, query: int) -> list[_Entry]:
        sides = [("supports", 1, self.indices, self.scores)]
        if self.opposing_indices is not None and self.opposing_scores is not None:
            sides.append(("opposes", -1, self.opposing_indices, self.opposing_scores))
        return [
            _Entry(role, rank, float(score), int(slot))
            for role, sign, indices, scores in sides
            for rank, (score, slot) in enumerate(
                zip(
                    scores[query],
                    self._positions.searchsorted(indices[query]),
                    strict=True,
                ),
                start=1,
            )
            if sign * score > 0
        ]

    def _names(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return what to call the queries and the retrieved rows."""
        return (
            self._query_names(),
            display.row_names(self._rows) or self._positions.tolist(),
        )

    def to_frame(self) -> Any:
        """Return a pandas table with one line for each query and training row.

        Its columns are ``query`` and ``row`` (pandas index labels, or else
        positions), the ``label`` explained, the ``role`` (``"supports"`` or
        ``"opposes"``), ``rank``, ``score`` and ``row_label``, then the training row's
        own columns or text. It warns of queries that no row supports.
        """
        pd = require("pandas", extra="plot")
        query_names, row_names = self._names()
        found = pd.DataFrame(
            [(q, *entry) for q in range(len(self)) for entry in self._entries(q)],
            columns=["query", *_Entry._fields],
        ).astype({"query": int, "slot": int, "score": float})
        query, slot = found["query"].to_numpy(), found["slot"].to_numpy()
        if lonely := [
            query_names[q] for q in range(len(self)) if self.scores[q, 0] <= 0
        ]:
            warnings.warn(
                f"No training row supports {len(lonely)} of the predictions, such as "
                f"that for query {lonely[0]!r}.",
                stacklevel=2,
            )
        table = pd.DataFrame(
            {
                "query": [query_names[q] for q in query],
                "label": self.labels[query],
                "role": found["role"],
                "rank": found["rank"],
                "score": found["score"],
                "row": [row_names[i] for i in slot],
                "row_label": self._row_labels[slot],
            }
        )
        is_pandas = isinstance(self._rows, pd.DataFrame)
        raw = self._rows if is_pandas else pd.DataFrame(display.columns(self._rows))
        if raw.empty:
            return table
        raw = raw.rename(columns={name: f"{name}_raw" for name in table.columns})
        return pd.concat([table, raw.iloc[slot].reset_index(drop=True)], axis=1)

    def _lines(self, query: int, position: int = 0) -> list[Line]:
        """Return the lines of a query, drawn from `position`, and of its rows."""
        query_names, row_names = self._names()
        name, label = (
            f"query {display.cell(query_names[query], 20)}",
            display.cell(self.labels[query], 20),
        )
        return [Line(name, label, "", 0, NEUTRAL, position)] + [
            Line(
                f"row {display.cell(row_names[entry.slot], 20)}",
                display.cell(self._row_labels[entry.slot], 20),
                f"{entry.score:+.3g}",
                entry.score,
                SUPPORTS if entry.score > 0 else OPPOSES,
                entry.slot,
            )
            for entry in self._entries(query)
        ]

    def plot(
        self,
        queries: int | Sequence[int] | None = None,
        *,
        columns: Sequence[str] | None = None,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw each query beside its training rows, as images, table rows or text.

        Parameters
        ----------
        queries : int or sequence of int, optional
            Positions of the queries to draw. The first five by default.
        columns : sequence of str, optional
            A table's columns to show. By default, as many of the first as fit.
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
        chosen = self._chosen(queries)
        groups = [
            Group(
                self._lines(query, len(self._positions) + i),
                note=_NO_SUPPORT * bool(self.scores[query, 0] <= 0),
            )
            for i, query in enumerate(chosen)
        ]
        parts, view = (
            [self._rows, take(self.queries, chosen)],
            View(columns, image_shape, channel_axis),
        )
        return draw(groups, parts, view, "score", self._about(), ax)

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        """Yield the printed cells for each of the first queries."""
        for query in self._chosen(None):
            head, *lines = self._lines(query)
            own = display.summaries(take(self.queries, np.array([query])), width)[0]
            slots = np.array([line.position for line in lines], dtype=np.intp)
            content = display.summaries(take(self._rows, slots), width) if lines else []
            cells = [[head.name, head.label, "score", own]] + [
                [line.name, line.label, line.score_text, text]
                for line, text in zip(lines, content, strict=True)
            ]
            if self.scores[query, 0] <= 0:
                cells.insert(1, ["", "", "", f"({_NO_SUPPORT})"])
            yield cells

    def _about(self) -> str:
        return f"Scores: {self.units}"
