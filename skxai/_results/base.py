"""What every result shares: its queries, and its printed and notebook forms."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._utils.pickling import Storable
from .._utils.typing import Array, Rows
from .display import cell, percent, row_names
from .markup import html_table, html_text, text_table

_MAX_QUERIES_SHOWN = 5
#: A value under this share of the largest is taken for a rounding error.
ROUNDING = 1e-7


class Result(Storable, ABC):
    """What can be saved, and shown as a title above some tables."""

    @abstractmethod
    def _title(self) -> str:
        """Say what it is, and what its numbers mean."""

    @abstractmethod
    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        """Yield the printed cells of each table."""

    def __repr__(self) -> str:
        tables = ("\n".join(text_table(cells)) for cells in self._tables(60))
        return (self._title() + "\n" + "\n\n".join(tables)).rstrip("\n")

    def _repr_html_(self) -> str:
        tables = "".join(map(html_table, self._tables(160)))
        return f"<div>{html_text(self._title(), 'p')}{tables}</div>"


class QueryResult(Result):
    """An explanation of each of some queries."""

    labels: Array
    queries: Rows
    predictions: Array | None = None
    probabilities: Array | None = None

    @abstractmethod
    def _about(self) -> str:
        """Say what the numbers mean."""

    def __len__(self) -> int:
        return len(self.labels)

    def _query_names(self) -> Sequence[Any]:
        return row_names(self.queries) or range(len(self))

    def _outcome(self, query: int, verb: str = "explained") -> tuple[str, str, str]:
        """Say what is explained, how probable it is, and any other prediction.

        `verb` introduces a label that is not known to be the prediction.
        """
        label, probability, other = cell(self.labels[query], 40), "", ""
        if self.predictions is not None:
            if (predicted := cell(self.predictions[query], 40)) == label:
                verb = "predicted"
            else:
                other = f"the model predicts {predicted}"
        if self.probabilities is not None:
            probability = f"probability {percent(self.probabilities[query])}"
        return f"{verb} {label}", probability, other

    def _chosen(self, queries: int | Sequence[int] | None) -> Array:
        """Return the positions of the queries to show: the first few by default."""
        everything = np.arange(len(self))
        if queries is None:
            return everything[:_MAX_QUERIES_SHOWN]
        return everything[np.atleast_1d(queries)]

    def _title(self) -> str:
        count = "1 query" if len(self) == 1 else f"{len(self)} queries"
        if len(self) > _MAX_QUERIES_SHOWN:
            count += f", the first {_MAX_QUERIES_SHOWN} shown"
        return f"{type(self).__name__} of {count}. {self._about()}."
