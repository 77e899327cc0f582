"""The result of explaining predictions by training rows."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._utils.optional import require
from .._utils.rows import take
from .._utils.typing import Array, Rows
from . import display
from .base import QueryResult
from .display import cell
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
    predictions : ndarray of shape (n_queries,) or None
        What the model predicts. A selector predicts nothing.
    probabilities : ndarray of shape (n_queries,) or None
        The model's probability of each of `labels`, if it gives any.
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
    predictions: Array | None = None
    probabilities: Array | None = None
    units: str
    queries: Rows
    # Only the retrieved rows are kept, so that sharing a result shares no others.
    _positions: Array
    _rows: Rows
    _row_labels: Array
    #: A table's columns, from the one that matters most.
    _ranking: Iterable[str] = ()
    #: How a query's caption introduces a label that is no prediction.
    _verb: str = "explained"

    _added_in_format = {
        2: {"predictions": None, "probabilities": None, "_ranking": (), "_verb": _verb}
    }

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
        return display.with_raw_columns(table, self._rows, slot)

    def _group(self, query: int, position: int = 0) -> Group:
        """Return the lines of a query, drawn from `position`, and of its rows."""
        query_names, row_names = self._names()
        label, probability, other = self._outcome(query, self._verb)
        notes = other, _NO_SUPPORT * bool(self.scores[query, 0] <= 0)
        name = f"query {cell(query_names[query], 20)}"
        lines = [Line(name, label, probability, 0, NEUTRAL, position)] + [
            Line(
                f"row {cell(row_names[entry.slot], 20)}",
                cell(self._row_labels[entry.slot], 40),
                f"{entry.score:+.3g}",
                entry.score,
                SUPPORTS if entry.score > 0 else OPPOSES,
                entry.slot,
            )
            for entry in self._entries(query)
        ]
        return Group(lines, note="; ".join(filter(None, notes)))

    def plot(
        self,
        queries: int | Sequence[int] | None = None,
        *,
        columns: Sequence[str] | None = None,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw each query beside its training rows, as images, lines, a table or text.

        Parameters
        ----------
        queries : int or sequence of int, optional
            Positions of the queries to draw. The first five by default.
        columns : sequence of str, optional
            A table's columns to show. By default as many as fit, from the one that
            matters most to the model.
        image_shape : tuple of int, optional
            The shape of one image, where images are held as flat rows.
        channel_axis : {0, -1}, optional
            The axis of one image or sequence that holds its channels, if that is
            ambiguous. Long rows of up to 16 channels are taken for sequences.
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure of a fitting size.

        Returns
        -------
        matplotlib.axes.Axes
        """
        chosen = self._chosen(queries)
        groups = [
            self._group(query, len(self._positions) + i)
            for i, query in enumerate(chosen)
        ]
        parts = [self._rows, take(self.queries, chosen)]
        view = View(columns, image_shape, channel_axis, self._ranking)
        title = self._about()
        if self.opposing_scores is not None:
            title = f"Training rows in blue support, and in orange oppose. {title}"
        return draw(groups, parts, view, "score", title, ax)

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        """Yield the printed cells for each of the first queries."""

        def describe(X: Rows, rows: list[int]) -> list[str]:
            return display.summaries(take(X, np.array(rows)), width, self._ranking)

        for query in self._chosen(None):
            (head, *lines), _, note = self._group(query)
            slots = [line.position for line in lines]
            content = describe(self._rows, slots) if lines else []
            verdict = ", ".join(filter(None, [head.label, head.score_text]))
            cells = [[head.name, verdict, "score", *describe(self.queries, [query])]]
            cells += [["", "", "", f"({note})"]] * bool(note)
            yield cells + [
                [line.name, line.label, line.score_text, text]
                for line, text in zip(lines, content, strict=True)
            ]

    def _about(self) -> str:
        return f"Scores: {self.units}"
