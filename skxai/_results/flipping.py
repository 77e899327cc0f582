"""The result of searching for training rows without which a prediction changes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.rows import take
from .._utils.typing import Array, Rows
from . import display
from .base import QueryResult
from .drawing import NEUTRAL, SUPPORTS, Group, Line, View, draw

_ROWS_SHOWN = 10


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FlippingRows(QueryResult):
    """For each query, training rows without which a refit predicts another class.

    Attributes
    ----------
    indices : list of ndarray
        For each query, positions in the data given to `fit`, in the order in which
        they were chosen. Empty where no set was found, and where a refit on all rows
        flips the prediction already.
    flipped : ndarray of bool, of shape (n_queries,)
        Whether a real refit without them changed the prediction.
    labels, new_labels : ndarray of shape (n_queries,)
        The prediction of the model, and of that refit.
    n_refits : ndarray of shape (n_queries,)
        The real refits that each search took.
    max_rows, max_refits : int
        The budget of each search.
    caveats : tuple of str
        What those refits copied from the model that its training had chosen.
    queries : array-like
        The rows that were explained.
    """

    indices: list[Array]
    flipped: Array
    labels: Array
    new_labels: Array
    n_refits: Array
    max_rows: int
    max_refits: int
    caveats: tuple[str, ...]
    queries: Rows
    # Only the rows that were found are kept, so that sharing a result shares no others.
    _positions: Array
    _rows: Rows
    _row_labels: Array
    #: A table's columns, from the one that matters most.
    _ranking: Iterable[str]

    @classmethod
    def _from_training(cls, X: Rows, y: Array, **fields: Any) -> "FlippingRows":
        positions = np.unique(np.concatenate(fields["indices"]))
        rows = display.materialise(take(X, positions)) if len(positions) else None
        return cls(_positions=positions, _rows=rows, _row_labels=y[positions], **fields)

    def _row_names(self) -> Sequence[Any]:
        return display.row_names(self._rows) or self._positions.tolist()

    def to_frame(self) -> Any:
        """Return a pandas table with one line for each query and training row.

        Its columns are ``query`` and ``row`` (pandas index labels, or else positions),
        ``label``, ``flipped``, ``new_label``, ``rank`` and ``row_label``, then the
        row's own columns or text. A query with no such rows has one line.
        """
        pd = require("pandas", extra="plot")
        has_rows = np.array([len(rows) > 0 for rows in self.indices])
        sizes = [max(len(rows), 1) for rows in self.indices]
        query, names = np.arange(len(self)).repeat(sizes), self._query_names()
        table = pd.DataFrame(
            {
                "query": [names[q] for q in query.tolist()],
                "label": self.labels[query],
                "flipped": self.flipped[query],
                "new_label": self.new_labels[query],
            }
        )
        slots = self._positions.searchsorted(np.concatenate(self.indices))
        row_names = self._row_names()
        rows = pd.DataFrame(
            {
                "rank": [1 + i for rows in self.indices for i in range(len(rows))],
                "row": [row_names[slot] for slot in slots],
                "row_label": self._row_labels[slots],
            }
        ).convert_dtypes()
        if len(slots):
            rows = display.with_raw_columns(rows, self._rows, slots)
        rows = rows.rename(columns={name: f"{name}_raw" for name in table.columns})
        return table.join(rows.set_axis(np.flatnonzero(has_rows[query])))

    def _verdict(self, query: int) -> str:
        if not self.flipped[query]:
            return (
                f"not flipped within {self.max_rows} rows and {self.max_refits} refits"
            )
        n, label = len(self.indices[query]), display.cell(self.new_labels[query], 20)
        if not n:
            return f"becomes {label} by chance, in a refit on all rows"
        verdict = (
            f"becomes {label} without {f'these {n} rows' if n > 1 else 'this row'}"
        )
        return verdict + f", of which {_ROWS_SHOWN} are shown" * (n > _ROWS_SHOWN)

    def _lines(self, query: int, position: int = 0) -> list[Line]:
        """Return the lines of a query, drawn from `position`, and of its first rows."""
        name = f"query {display.cell(self._query_names()[query], 20)}"
        label = f"predicted {display.cell(self.labels[query], 40)}"
        names = self._row_names()
        return [Line(name, label, "", 0, NEUTRAL, position)] + [
            Line(
                f"row {display.cell(names[slot], 20)}",
                display.cell(self._row_labels[slot], 20),
                "",
                0,
                SUPPORTS,
                slot,
            )
            for slot in self._positions.searchsorted(self.indices[query][:_ROWS_SHOWN])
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
        """Draw each query beside its first ten rows, as images, table rows or text.

        Parameters
        ----------
        queries : int or sequence of int, optional
            Positions of the queries to draw. The first five by default.
        columns : sequence of str, optional
            A table's columns to show. By default, those that matter most to the model.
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
            Group(self._lines(q, len(self._positions) + i), note=self._verdict(q))
            for i, q in enumerate(chosen)
        ]
        parts = [self._rows] * bool(len(self._positions)) + [take(self.queries, chosen)]
        view = View(columns, image_shape, channel_axis, self._ranking)
        return draw(groups, parts, view, "", self._about(), ax)

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        def describe(X: Rows, rows: list[int]) -> list[str]:
            return display.summaries(take(X, np.array(rows)), width, self._ranking)

        for query in self._chosen(None):
            head, *lines = self._lines(query)
            slots = [line.position for line in lines]
            content = describe(self._rows, slots) if lines else []
            yield [
                [head.name, head.label, *describe(self.queries, [query])],
                ["", "", f"({self._verdict(query)})"],
                *([a.name, a.label, b] for a, b in zip(lines, content, strict=True)),
            ]

    def _about(self) -> str:
        n = self.flipped.sum()
        about = f"Refits without some training rows flipped {n} of {len(self)}"
        return ", ".join([about, *self.caveats])
