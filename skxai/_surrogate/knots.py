"""A few values that stand for all of a column's, and interpolation between them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._utils.rows import spaced
from .._utils.typing import Array
from .groups import ColumnGroup

#: Stands for infinity, and for sentinels such as the largest float, whose squares
#: would overflow.
LARGEST = 1e100
_MAX_NUMBERS = 32
# Knots are picked from these quantiles, which crowd towards the extremes.
_TAIL = np.geomspace(1e-7, 2**-8, 32)
_QUANTILES = np.r_[np.linspace(0, 1, 257), _TAIL, 1 - _TAIL]
# A gross outlier lies this many interquartile ranges of the distinct values beyond
# their quartiles, and at most this share of the rows lie with it.
_FENCE, _OUTLIER_SHARE = 10, 0.05
# A jump at an unknown place between two knots gives a mean this standard error,
# relative to the distances of those knots from their neighbours' chords.
_JUMP_ERROR = 6**-0.5


class _Column(NamedTuple):
    #: The knots in increasing order, and then NaN if any number is missing.
    values: Array
    #: The number of rows that each stands for, and of those the ones off the knots.
    counts: Array
    between: Array
    #: The least and greatest values that are not gross outliers.
    bulk: tuple[float, float] = (-np.inf, np.inf)


class Knots:
    """Some training values of each column, and a missing one if it has any.

    A number's knots include its extremes. A category's are its commonest levels.
    A function of each column is given by its *heights* at the knots, in an array of
    shape (columns, knots) in which only the cells in `is_knot` count.
    """

    def __init__(
        self,
        values: Array,
        is_category: Array,
        n_samples: int,
        groups: Mapping[int, ColumnGroup],
    ) -> None:
        n_levels = count_levels(n_samples, len(values))
        n_numbers = min(2 + n_samples // (8 * len(values)), _MAX_NUMBERS)
        columns = [
            _Column(groups[j].knots, groups[j].shares, 0 * groups[j].shares)
            if j in groups
            else (
                _levels(column, n_levels)
                if is_category[j]
                else _numbers(column, n_numbers)
            )
            for j, column in enumerate(values)
        ]
        sizes = np.array([len(each.values) for each in columns])
        self.is_knot = np.arange(sizes.max()) < sizes[:, None]
        self._values, counts, between = (
            self.to_heights(np.concatenate([each[k] for each in columns]))
            for k in range(3)
        )
        self._is_category = is_category
        self._shares = counts / counts.sum(axis=1, keepdims=True)
        self._between = between / values.shape[1]
        self._last = sizes - 1 - np.isnan(self._values).any(axis=1)
        self._low, self._high = np.transpose([each.bulk for each in columns])[..., None]
        #: A training row that holds each knot.
        self.rows = np.array(
            [
                np.resize([_find(column, knot) for knot in each.values], sizes.max())
                for column, each in zip(values, columns, strict=True)
            ]
        )

    def to_heights(self, numbers: Array) -> Array:
        """Arrange one number for each knot, column after column, as heights."""
        heights = np.zeros(self.is_knot.shape)
        heights[self.is_knot] = numbers
        return heights

    def outlier_sides(self, values: Array) -> Array:
        """Return -1 for low gross outliers, 1 for high ones and 0 for other values."""
        return (values > self._high).astype(np.int8) - (values < self._low)

    def places(self, values: Array) -> Array:
        """Return each value's fractional position among its column's knots.

        A level or a missing number that is no knot comes after all of them.
        """
        places, other = np.empty(values.shape), self.is_knot.shape[1]
        for j, (column, last) in enumerate(zip(values, self._last, strict=True)):
            knots = self._values[j, : last + 1]
            if self._is_category[j]:
                nearest = np.minimum(knots.searchsorted(column), last)
                places[j] = np.where(knots[nearest] == column, nearest, other)
                continue
            places[j] = (
                np.interp(column, knots, range(last + 1)) if last >= 0 else other
            )
            has_gaps = np.isnan(self._values[j]).any()
            places[j, np.isnan(column)] = last + 1 if has_gaps else other
        return places

    def interpolate(self, heights: Array, values: Array, places: Array) -> Array:
        """Evaluate functions on `values` of shape (columns, rows), at their `places`.

        Where there is no knot to go by, a function takes its mean. Beyond the training
        range, it follows the chord between the extremes.
        """
        means = self.mean(heights)[:, None]
        table = np.hstack([heights, means, means])
        below = places.astype(np.intp)
        fractions = places - below
        below += table.shape[1] * np.arange(len(table))[:, None]
        found = table.take(below) * (1 - fractions) + table.take(below + 1) * fractions

        last = np.maximum(self._last, 0)[:, None]
        low, high = self._values[:, :1], np.take_along_axis(self._values, last, 1)
        beyond = values - np.clip(values, low, high)
        is_beyond = (abs(beyond) > 0) & (last > 0) & ~self._is_category[:, None]
        if is_beyond.any():
            is_beyond &= abs(values) < LARGEST
            rise = np.take_along_axis(heights, last, 1) - heights[:, :1]
            slopes = rise / np.where(last > 0, high - low, 1)
            found[is_beyond] += (slopes * beyond)[is_beyond]
        return found

    def mean(self, heights: Array) -> Array:
        """Return each function's mean over the training rows."""
        return (self._shares * heights).sum(axis=1)

    def error(self, heights: Array) -> Array:
        """Return the standard error of `mean`, judged by how each function bends."""
        x, y = self._values, heights
        is_inner = np.arange(1, x.shape[1] - 1) < self._last[:, None]
        spans = np.where(is_inner, x[:, 2:] - x[:, :-2], 1)
        along = np.where(is_inner, x[:, 1:-1] - x[:, :-2], 0) / spans
        bends = y[:, 1:-1] - y[:, :-2] * (1 - along) - y[:, 2:] * along
        bends *= is_inner * self._between[:, 1:-1]
        return _JUMP_ERROR * np.linalg.norm(bends, axis=1)


def count_levels(n_samples: int, n_columns: int) -> int:
    """Count a category's knots. It gets more than a number, which is interpolated."""
    return 2 + n_samples // (4 * n_columns)


def _find(column: Array, value: float) -> int:
    return int((np.isnan(column) if np.isnan(value) else column == value).argmax())


def _levels(codes: Array, n: int) -> _Column:
    counts = np.bincount(codes.astype(np.intp))
    levels = np.sort(np.argsort(-counts, kind="stable")[:n])
    return _Column(levels, counts[levels], np.zeros(len(levels)))


def _numbers(column: Array, n: int) -> _Column:
    ordered = np.sort(column[~np.isnan(column)])
    distinct = ordered[ordered != np.append(np.nan, ordered[:-1])]
    knots = _spread_out(ordered, distinct, n) if len(distinct) > n else distinct
    starts, ends = ordered.searchsorted(knots), ordered.searchsorted(knots, "right")
    # A value between two knots is split between them, as interpolation splits it.
    between = np.zeros(len(knots))
    for k in np.flatnonzero(ends[:-1] < starts[1:]):
        inside, width = ordered[ends[k] : starts[k + 1]], knots[k + 1] - knots[k]
        between[k] += (knots[k + 1] - inside).sum() / width
        between[k + 1] += (inside - knots[k]).sum() / width
    counts = between + (ends - starts)
    if n_missing := len(column) - len(ordered):
        knots, counts = np.append(knots, np.nan), np.append(counts, n_missing)
        between = np.append(between, 0)
    found = _Column(knots, counts, between)
    return found._replace(bulk=_bulk(ordered, distinct)) if len(distinct) > 2 else found


def _bulk(ordered: Array, distinct: Array) -> tuple[float, float]:
    """Set the fences by the distinct values, since most of a column may be zeros."""
    quarter = -(-(len(distinct) - 1) // 4)
    low, high = distinct[quarter], distinct[-1 - quarter]
    reach = _FENCE * max(high - low, np.diff(distinct).min())
    limit = _OUTLIER_SHARE * len(ordered)
    below = ordered.searchsorted(low - reach)
    above = len(ordered) - ordered.searchsorted(high + reach, "right")
    return ordered[below * (below <= limit)], ordered[-1 - above * (above <= limit)]


def _spread_out(ordered: Array, distinct: Array, n: int) -> Array:
    """Pick `n` values, the extremes among them, that are far apart in rank and size."""
    quantiles = ordered[np.rint(_QUANTILES * (len(ordered) - 1)).astype(np.intp)]
    values = np.union1d(quantiles, distinct[spaced(len(distinct), 128)])
    ranks = ordered.searchsorted(values) + ordered.searchsorted(values, "right")
    low, centre, high = values[[len(values) // 4, len(values) // 2, -len(values) // 4]]
    sizes = np.arcsinh((values - centre) / (high - low))
    position = ranks / len(ordered) + sizes / np.ptp(sizes)
    is_knot = np.isin(np.arange(len(values)), [0, len(values) - 1])
    gaps = np.minimum(position - position[0], position[-1] - position)
    for _ in range(n - 2):
        # Both sides of a leap in size need a knot, or a line would run across it.
        line = np.interp(values, values[is_knot], position[is_knot])
        # Rounded, so that a column's units cannot settle a tie.
        best = np.round(gaps + 2 * abs(position - line), 5).argmax()
        is_knot[best], gaps = True, np.minimum(gaps, abs(position - position[best]))
    return values[is_knot]
