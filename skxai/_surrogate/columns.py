"""A table's raw cells as numbers: their values, and their ranks in training."""

from collections.abc import Hashable
from datetime import date, datetime
from heapq import nlargest
from numbers import Number
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from .._utils.tables import column_arrays, column_names, is_missing
from .._utils.typing import Array, Rows

# A level gets a term of its own in the surrogate if it has this share of the rows.
_COMMON_SHARE, _MAX_COMMON = 0.02, 12
_REFERENCE_ROWS = 2048


class Cells(NamedTuple):
    """Encoded rows, in arrays of shape (columns, rows)."""

    #: Numbers and days, with NaN for missing ones, or a category's code.
    values: Array
    #: The share of training values below each, counting ties as half.
    ranks: Array

    def gather(self, sources: Array) -> Self:
        """Make new rows, as `tables.gather` does."""
        flat = sources + self.values.shape[1] * np.arange(len(sources))[:, None]
        return type(self)(self.values.take(flat), self.ranks.take(flat))

    def take(self, rows: Any) -> Self:
        """Select rows."""
        return type(self)(self.values[:, rows], self.ranks[:, rows])


class Columns:
    """What the training rows say about each column: its kind, centre and spread.

    Ranks come from a sample of the rows alone, and missing numbers rank lowest.
    """

    def __init__(self, X: Rows, is_category: Array) -> None:
        self.names = column_names(X)
        self._codes: dict[int, dict[Any, int]] = {}
        values = np.empty(X.shape[::-1])
        for j, column in enumerate(column_arrays(X)):
            numbers = None if is_category[j] else self._numbers(column, j)
            if numbers is None:
                self._codes[j] = {}
            values[j] = _code(column, self._codes[j]) if numbers is None else numbers
        self.is_category = np.isin(np.arange(len(values)), list(self._codes))

        gaps = np.isnan(values)
        self.missing_share = gaps.mean(axis=1)
        present = np.ma.masked_array(values, gaps)
        self.mean = present.mean(axis=1).filled(0)
        self.scale = present.std(axis=1).filled(0)
        self.scale[self.scale == 0] = 1
        #: The share of the rows that have each code, by column.
        self.shares = {
            j: dict(enumerate(np.bincount(values[j].astype(np.intp)) / X.shape[0]))
            for j in self._codes
        }
        #: The column and code of each common level.
        self.common = np.array(
            [
                (j, code)
                for j, shares in self.shares.items()
                for code in nlargest(_MAX_COMMON, shares, key=shares.__getitem__)
                if shares[code] >= _COMMON_SHARE
            ],
            dtype=np.intp,
        ).reshape(-1, 2)
        #: The positions of the sample's rows, and their cells.
        self.rows = _sample(values)
        self._sorted = np.sort(sortable(values[:, self.rows]), axis=1)
        self.reference = self._with_ranks(values.take(self.rows, axis=1))

    def _numbers(self, column: Array, j: int) -> Array | None:
        """Return a column as floats, with times in days, or None if it has none."""
        if column.dtype.kind in "Mm":
            since = (
                column - np.datetime64(0, "s") if column.dtype.kind == "M" else column
            )
            return since / np.timedelta64(1, "D")
        if column.dtype.kind == "O":
            kinds = Number | np.bool_ | date
            if not isinstance(column[0], Hashable):
                raise ValueError(
                    f"Column {self.names[j]!r} holds a {type(column[0]).__name__} in "
                    "each cell, which is neither a number nor a category."
                )
            if not all(isinstance(x, kinds) or is_missing(x) for x in column):
                return None
            column = np.array([_number(x) for x in column])
        if column.dtype.kind == "c":
            raise ValueError(
                f"Complex data not supported, in column {self.names[j]!r}."
            )
        if column.dtype.kind not in "biuf":
            return None
        if np.isinf(column).any():
            raise ValueError(f"Column {self.names[j]!r} contains infinity.")
        return column

    def encode(self, X: Rows) -> Cells:
        """Encode rows that have the training rows' columns."""
        values = np.empty(X.shape[::-1])
        for j, column in enumerate(column_arrays(X)):
            if j in self._codes:
                values[j] = _code(column, self._codes[j].copy())
            elif (numbers := self._numbers(column, j)) is not None:
                values[j] = numbers
            else:
                raise ValueError(
                    f"Column {self.names[j]!r} held numbers in fit, but not here."
                )
        return self._with_ranks(values)

    def _with_ranks(self, values: Array) -> Cells:
        n = self._sorted.shape[1]
        counts = [
            known.searchsorted(column, "left") + known.searchsorted(column, "right")
            for known, column in zip(self._sorted, sortable(values), strict=True)
        ]
        return Cells(values, np.clip(counts, 1, 2 * n - 1) / (2 * n))

    def positions(self, cells: Cells) -> Array:
        """Return coordinates for `distances`: normal scores, and categories' codes."""
        scores = np.where(self.is_category[:, None], cells.values, ndtri(cells.ranks))
        return scores.astype(np.float32)

    def distances(self, positions: Array, query: Array) -> Array:
        """Return root mean square differences. Two categories are √2 apart."""
        squares = np.square(positions - query[:, None])
        squares[self.is_category] = np.float32(2) * (squares[self.is_category] > 0)
        return np.sqrt(squares.mean(axis=0))


def sortable(values: Array) -> Array:
    """Put missing numbers below all others."""
    return np.where(np.isnan(values), -np.inf, values)


def _sample(values: Array) -> Array:
    """Pick the same rows for every seed, among which each column varies if it can."""
    rows = np.random.default_rng(0).permutation(values.shape[1])[:_REFERENCE_ROWS]
    kept = sortable(values[:, rows])
    is_flat = (kept == kept[:, :1]).all(axis=1)
    others = (sortable(values[is_flat]) != kept[is_flat, :1]).argmax(axis=1)
    return np.append(rows, np.setdiff1d(others, rows))


def _number(value: Any) -> float:
    if is_missing(value):
        return np.nan
    if isinstance(value, datetime):
        return value.timestamp() / 86400
    return (value - date(1970, 1, 1)).days if isinstance(value, date) else float(value)


def _code(column: Array, codes: dict[Any, int]) -> Array:
    """Look categories up in `codes`, and add any new ones. Missing is one of them."""
    cells = column.tolist()
    found = {
        cell: codes.setdefault(None if is_missing(cell) else cell, len(codes))
        for cell in dict.fromkeys(cells)
    }
    return np.fromiter(map(found.__getitem__, cells), np.intp, len(cells))
