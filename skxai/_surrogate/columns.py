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
from .groups import ColumnGroup, name_features
from .knots import LARGEST, Knots, count_levels

# A level gets a term of its own in the surrogate if it has this share of the rows.
_COMMON_SHARE, _MAX_COMMON = 0.02, 12
_REFERENCE_ROWS = 2048


class Cells(NamedTuple):
    """Encoded rows, in arrays of shape (columns, rows)."""

    #: Numbers and days, with NaN for missing ones, or a category's code.
    values: Array
    #: The share of training values below each, counting ties as half.
    ranks: Array
    #: Each one's fractional position among its column's knots.
    places: Array
    #: The terms of every `ColumnGroup`, of shape (terms, rows).
    members: Array

    @classmethod
    def join(cls, *parts: Self) -> Self:
        """Put rows one after another."""
        return cls(*map(np.hstack, zip(*parts, strict=True)))

    def take(self, rows: Any) -> Self:
        """Select rows."""
        return type(self)(*(field[:, rows] for field in self))


class Columns:
    """What the training rows say about each column: its kind, centre and spread.

    A group of the user's columns is one column here. Ranks come from a sample of the
    rows alone, and missing numbers rank lowest.
    """

    def __init__(
        self, X: Rows, is_category: Array, feature_groups: Any, n_samples: int
    ) -> None:
        self._raw_names = column_names(X)
        #: The column here that each of the user's belongs to.
        self.names, self.owners = name_features(feature_groups, self._raw_names)
        self._codes: dict[int, dict[Any, int]] = {}
        raw = np.empty(X.shape[::-1])
        for j, column in enumerate(column_arrays(X)):
            numbers = None if is_category[j] else self._numbers(column, j)
            if numbers is None:
                levels = dict.fromkeys(map(_level, dict.fromkeys(column.tolist())))
                self._codes[j] = {level: code for code, level in enumerate(levels)}
            raw[j] = _code(column, self._codes[j]) if numbers is None else numbers
        is_coded = np.isin(np.arange(len(raw)), list(self._codes))
        #: A row in which each column is infinite, if it is in any.
        self.infinite_rows = {
            name: int(is_huge.argmax())
            for name, column in zip(self._raw_names, raw, strict=True)
            if (is_huge := abs(column) == LARGEST).any()
        }
        _, self._firsts, sizes = np.unique(self.owners, True, return_counts=True)
        n_levels = count_levels(n_samples, len(sizes))
        self.groups = {
            j: ColumnGroup(raw[self.owners == j], is_coded[self.owners == j], n_levels)
            for j in np.flatnonzero(sizes > 1).tolist()
        }
        #: The column that each of `Cells.members` belongs to.
        self.member_owners = np.array(
            [j for j, group in self.groups.items() for _ in group.at_knots], np.intp
        )
        self.is_category = is_coded[self._firsts] | (sizes > 1)
        values = self._merged(raw)

        gaps = np.isnan(values)
        self.missing_share = gaps.mean(axis=1)
        self.mean, self.scale = np.zeros((2, len(values)))
        for j in np.flatnonzero(~self.is_category & (self.missing_share < 1)).tolist():
            present = values[j, ~gaps[j]]
            self.mean[j], self.scale[j] = present.mean(), present.std()
        self.scale[self.scale == 0] = 1
        #: The share of the rows that have each code, by column.
        self.shares = {
            j: dict(enumerate(np.bincount(values[j].astype(np.intp)) / X.shape[0]))
            for j in np.flatnonzero(self.is_category).tolist()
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
        self.knots = Knots(values, self.is_category, n_samples, self.groups)
        #: The positions of the sample's rows, and their cells.
        self.rows = _sample(values)
        self._sorted = np.sort(sortable(values[:, self.rows]), axis=1)
        self.reference = self._cells(raw.take(self.rows, axis=1))
        #: The cells of a small table whose columns hold the knots.
        self.at_knots = self._cells(
            np.take_along_axis(raw, self.knots.rows[self.owners], 1)
        )
        # Each column's ranks, 2 above the last one's, so that one search serves all.
        ranks = np.sort(self.reference.ranks, axis=1)
        self._ranks = (ranks + 2 * np.arange(len(ranks))[:, None]).ravel()
        self._rank_sums = np.append(0, ranks.cumsum())

    def _merged(self, raw: Array) -> Array:
        """Replace each group's columns by the codes of their combinations."""
        values = raw[self._firsts] if self.groups else raw
        for j, group in self.groups.items():
            values[j] = group.codes(raw[self.owners == j])
        return values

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
                    f"Each cell of column {self._raw_names[j]!r} holds a "
                    f"{type(column[0]).__name__}, which is neither a number nor a "
                    "category."
                )
            if not all(isinstance(x, kinds) or is_missing(x) for x in column):
                return None
            column = np.array([_number(x) for x in column])
        if column.dtype.kind == "c":
            raise ValueError(
                f"Complex data not supported, in column {self._raw_names[j]!r}."
            )
        if column.dtype.kind not in "biuf":
            return None
        return column.astype(np.float64).clip(-LARGEST, LARGEST)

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
                    f"Column {self._raw_names[j]!r} held numbers in fit, but not here."
                )
        return self._cells(values)

    def _cells(self, raw: Array) -> Cells:
        values, n = self._merged(raw), self._sorted.shape[1]
        counts = [
            known.searchsorted(column, "left") + known.searchsorted(column, "right")
            for known, column in zip(self._sorted, sortable(values), strict=True)
        ]
        ranks = np.clip(counts, 1, 2 * n - 1) / (2 * n)
        places, members = self.knots.places(values), [values[:0]]
        for j, group in self.groups.items():
            members.append(group.terms(cells := raw[self.owners == j]))
            is_other = places[j] >= len(group.knots)
            places[j, is_other] = group.nearest(cells[:, is_other])
        return Cells(values, ranks, places, np.vstack(members))

    def gather(self, cells: Cells, sources: Array) -> Cells:
        """Make new rows, as `tables.gather` does."""
        flat = sources + cells.values.shape[1] * np.arange(len(sources))[:, None]
        members = np.take_along_axis(cells.members, sources[self.member_owners], 1)
        return Cells._make([*(field.take(flat) for field in cells[:3]), members])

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
        first, end = self._search(query, 0), self._search(query, 0, "right")
        # A value beyond the sample has the rank of its extreme.
        is_known = self._sorted.take(first, mode="clip") == sortable(query.values[:, 0])
        return is_known * (end - first) / len(self.rows)

    def _search(self, query: Cells, shift: float, side: Any = "left") -> Array:
        """Place the query's ranks, plus `shift`, among all of `_ranks`."""
        ranks = query.ranks[:, 0] + 2 * np.arange(len(self.names))
        return self._ranks.searchsorted(ranks + shift, side)

    def mean_gaps(self, query: Cells, reach: float) -> tuple[Array, Array]:
        """Compare the sample's ranks with the query's, by column.

        Return their mean distance, counted up to `reach`, and the share that differ.
        """
        own, n, sums = query.ranks[:, 0], len(self.rows), self._rank_sums
        low, middle, high = (self._search(query, x) for x in (-reach, 0, reach))
        below = own * (middle - low) - (sums[middle] - sums[low])
        above = sums[high] - sums[middle] - own * (high - middle)
        n_equal = self._search(query, 0, "right") - middle
        return (below + above + reach * (n - high + low)) / n, 1 - n_equal / n

    def positions(self, cells: Cells) -> Array:
        """Return coordinates for `distances`: normal scores, and categories' codes."""
        scores = np.where(self.is_category[:, None], cells.values, ndtri(cells.ranks))
        return scores.astype(np.float32)

    def distances(self, positions: Array, query: Array) -> Array:
        """Return root mean square differences. Two categories are √2 apart."""
        gaps = positions - query[:, None]
        gaps[self.is_category] = np.float32(2**0.5) * (gaps[self.is_category] != 0)
        return np.sqrt(np.einsum("jn,jn->n", gaps, gaps) / len(gaps))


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
