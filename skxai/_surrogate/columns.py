"""A table's raw cells as numbers: their values, and their ranks in training."""

from collections.abc import Hashable
from datetime import date, datetime
from heapq import nlargest
from numbers import Number
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np
from scipy.special import ndtri

from .._utils.tables import column_arrays, column_names, is_missing
from .._utils.typing import Array, Rows
from .knots import Knots

# A level gets a term of its own in the surrogate if it has this share of the rows.
_COMMON_SHARE, _MAX_COMMON = 0.02, 12
_REFERENCE_ROWS = 2048
# The largest float is a common sentinel, and its square would overflow.
_LARGEST = 1e100


class Cells(NamedTuple):
    """Encoded rows, in arrays of shape (columns, rows)."""

    #: Numbers and days, with NaN for missing ones, or a category's code.
    values: Array
    #: The share of training values below each, counting ties as half.
    ranks: Array
    #: Each one's fractional position among its column's knots.
    places: Array

    @classmethod
    def join(cls, *parts: Self) -> Self:
        """Put rows one after another."""
        return cls(*map(np.hstack, zip(*parts, strict=True)))

    def gather(self, sources: Array) -> Self:
        """Make new rows, as `tables.gather` does."""
        flat = sources + self.values.shape[1] * np.arange(len(sources))[:, None]
        return type(self)(*(field.take(flat) for field in self))

    def take(self, rows: Any) -> Self:
        """Select rows."""
        return type(self)(*(field[:, rows] for field in self))


class Columns:
    """What the training rows say about each column: its kind, centre and spread.

    Ranks come from a sample of the rows alone, and missing numbers rank lowest.
    """

    def __init__(self, X: Rows, is_category: Array, n_samples: int) -> None:
        self.names = column_names(X)
        self._codes: dict[int, dict[Any, int]] = {}
        values = np.empty(X.shape[::-1])
        for j, column in enumerate(column_arrays(X)):
            numbers = None if is_category[j] else self._numbers(column, j)
            if numbers is None:
                levels = dict.fromkeys(map(_level, dict.fromkeys(column.tolist())))
                self._codes[j] = {level: code for code, level in enumerate(levels)}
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
        self.knots = Knots(values, self.is_category, n_samples)
        #: The positions of the sample's rows, and their cells.
        self.rows = _sample(values)
        self._sorted = np.sort(sortable(values[:, self.rows]), axis=1)
        self.reference = self._with_ranks(values.take(self.rows, axis=1))
        #: The cells of a small table whose columns hold the knots.
        self.at_knots = self._with_ranks(np.take_along_axis(values, self.knots.rows, 1))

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
        return column.astype(np.float64).clip(-_LARGEST, _LARGEST)

    def encode(self, X: Rows) -> Cells:
        """Encode rows that have the training rows' columns."""
        values = np.empty(X.shape[::-1])
        for j, column in enumerate(column_arrays(X)):
            if j in self._codes:
                values[j] = _code(column, self._codes[j])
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
        ranks = np.clip(counts, 1, 2 * n - 1) / (2 * n)
        return Cells(values, ranks, self.knots.places(values))

    def ruled_by_outliers(self) -> list[Any]:
        """Name the columns whose gross outliers move the mean by half a deviation."""
        values = self.reference.values
        usual = np.ma.masked_invalid(values)
        usual[self.knots.outlier_sides(values) != 0] = np.ma.masked
        is_moved = abs(self.mean - usual.mean(axis=1)) > usual.std(axis=1) / 2
        has_outliers = self.knots.outlier_sides(self.at_knots.values).any(axis=1)
        return [
            self.names[j] for j in np.flatnonzero(is_moved.filled(0) & has_outliers)
        ]

    def ties(self, query: Cells) -> Array:
        """Return the share of the sample that has the query's value, by column."""
        return (self._sorted == sortable(query.values)).mean(axis=1)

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


def _level(cell: Any) -> Any:
    return None if is_missing(cell) else cell


def _code(column: Array, codes: dict[Any, int]) -> Array:
    """Look categories up in `codes`. Missing is one of them.

    An unseen level's code follows from its name, so that it is the same in every call.
    """
    cells, found = column.tolist(), {}
    for cell in dict.fromkeys(cells):
        code = codes.get(level := _level(cell))
        found[cell] = len(codes) + crc32(repr(level).encode()) if code is None else code
    return np.fromiter(map(found.__getitem__, cells), np.int64, len(cells))
