"""Units for a matrix's columns, so that those it was recorded in decide nothing.

A table's columns are standardised. Pixels, embeddings and word weights are not: their
columns share a unit, and one that varies little is one that says little.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.utils.extmath import row_norms
from sklearn.utils.sparsefuncs import mean_variance_axis, min_max_axis

from .rows import dense
from .typing import Array, Matrix

# Statistics come from at most this many rows.
_MAX_ROWS = 50_000
# Only this many columns can be an embedding's or words. Of them, this many must be more
# than flags, and as many can be pixels.
_MIN_COLUMNS, _MIN_NUMBERS = 64, 32
# Fewer columns than this may be in order of their spread by chance.
_MIN_SORTED = 8
# Columns share a unit if their spreads' quartiles are within the first factor. One
# that is further than the second from the median has a unit of its own.
_QUARTILE_RATIO, _STRAY_RATIO = 4, 20
# A value is a gross outlier when it is this many of the others' ranges from them.
_FENCE = 10


class Distribution(NamedTuple):
    """A column's distinct values in order, and how often each occurs."""

    values: Array
    counts: Array

    @property
    def mean(self) -> float:
        """The mean, or 0 for a column of missing values."""
        return float(self.counts @ self.values / max(self.counts.sum(), 1))

    @property
    def std(self) -> float:
        """The standard deviation."""
        squares = self.counts @ np.square(self.values - self.mean)
        return float(np.sqrt(squares / max(self.counts.sum(), 1)))

    @property
    def typical_difference(self) -> float:
        """The root mean square difference between rows that differ, or 0 if none do.

        For continuous numbers it is proportional to the standard deviation. Unlike
        that, it is 1 for any 0/1 column, so rare categories and words do not dominate.
        """
        if len(self.values) < 2:
            return 0.0
        shares = self.counts / self.counts.sum()
        return float(self.std * np.sqrt(2 / (1 - shares @ shares)))

    def without_outliers(self) -> Self:
        """Leave out values such as an age of 999999, however many rows have them."""
        if len(self.values) < 3:
            return self
        tail = -(-(len(self.values) - 1) // 10)
        low, high = self.values[[tail, -1 - tail]]
        if low == high:  # three values: the smaller gap is the ordinary one
            reach = _FENCE**2 * np.diff(self.values).min()
        else:
            reach = _FENCE * (high - low)
        kept = (low - reach <= self.values) & (self.values <= high + reach)
        if 2 * self.counts[kept].sum() < self.counts.sum():  # then they are no outliers
            return self
        return type(self)(self.values[kept], self.counts[kept])


def distributions(X: Matrix) -> Iterator[tuple[int, Distribution]]:
    """Yield each column's position and distribution, without its missing values.

    The empty columns of a sparse matrix are passed over.
    """
    if not sparse.issparse(X):
        for j, column in enumerate(X.T):
            present = column[~np.isnan(column)].astype(np.float64, copy=False)
            yield j, Distribution(*np.unique(present, return_counts=True))
        return
    X = sparse.csc_array(X)
    for j in np.flatnonzero(np.diff(X.indptr)).tolist():
        stored = X.data[X.indptr[j] : X.indptr[j + 1]]
        values, counts = np.unique(stored[np.abs(stored) > 0], return_counts=True)
        if zeros := X.shape[0] - counts.sum() - np.isnan(stored).sum():
            at = np.searchsorted(values, 0)
            values, counts = np.insert(values, at, 0), np.insert(counts, at, zeros)
        yield j, Distribution(values.astype(np.float64), counts)


class _Summary(NamedTuple):
    """Statistics of all columns at once, as there may be a million."""

    low: Array
    high: Array
    mean: Array
    #: Whether a column has more than two values.
    is_number: Array
    #: The share of pairs of rows that differ, counting ties at 0 and the extremes.
    differing: Array
    #: The typical difference, by that share.
    spread: Array

    @classmethod
    def of(cls, X: Matrix) -> Self:
        n, width = X.shape
        if sparse.issparse(X):
            X = sparse.csr_matrix(X, dtype=np.float64)
            low, high = min_max_axis(X, axis=0)
            mean, variance = mean_variance_axis(X, axis=0)
            zeros = n - np.bincount(X.indices, X.data != 0, width)
            at_low, at_high = (
                np.where(
                    end, np.bincount(X.indices, X.data == end[X.indices], width), zeros
                )
                for end in (low, high)
            )
        else:
            low, high = X.min(axis=0), X.max(axis=0)
            mean = X.mean(axis=0, dtype=np.float64)
            variance = X.var(axis=0, dtype=np.float64)
            at_low, at_high, zeros = ((end == X).sum(axis=0) for end in (low, high, 0))
        ties = np.array([at_low, at_high, zeros * (low < 0) * (high > 0)]) / n
        # Values that differ only by rounding are equal.
        varies = high - low > 4 * np.spacing(np.maximum(-low, high))
        differing = np.where(varies, 1 - np.square(ties).sum(axis=0), 0)
        spread = np.sqrt(2 * variance / np.where(varies, differing, np.inf))
        return cls(low, high, mean, varies & (at_low + at_high < n), differing, spread)


def column_units(X: Matrix, *, standardise: bool = False) -> Array | None:
    """Return what to divide each column by, or None if the columns share a unit.

    With `standardise`, they are taken to share none.
    """
    sample = _sample(X)
    columns = _Summary.of(sample)
    if not standardise and _are_pixels(columns):
        # So look percentages, among which a few columns may have another unit.
        units = _units_of_strays(sample, columns, np.percentile(columns.spread, 75))
        return units if units is not None and (units != 1).mean() <= 0.1 else None
    if not standardise and _is_known_kind(X, sample, columns):
        return None
    if not standardise and X.shape[1] >= _MIN_COLUMNS:
        if _are_small_counts(columns):
            return None
        if len(spreads := columns.spread[columns.is_number]) >= _MIN_NUMBERS:
            lower, median, upper = np.percentile(spreads, [25, 50, 75])
            if upper <= _QUARTILE_RATIO * lower:
                return _units_of_strays(sample, columns, median)
    return _standard_units(sample, columns)


def surely_share_a_unit(X: Matrix) -> bool:
    """Tell whether rows are pixels, principal components or of length 1."""
    sample = _sample(X)
    return _is_known_kind(X, sample, _Summary.of(sample))


def _sample(X: Matrix) -> Matrix:
    if X.shape[0] <= _MAX_ROWS:
        return X
    return X[np.random.default_rng(0).integers(X.shape[0], size=_MAX_ROWS)]


def _is_known_kind(X: Matrix, sample: Matrix, columns: _Summary) -> bool:
    return (
        have_unit_length(sample)
        or _are_pixels(columns)
        or _are_orthogonal(X, columns)
        or _have_a_spectrum(columns)
    )


def typical_differences(X: Matrix) -> Array:
    """Return each column's typical difference, without its gross outliers."""
    result = np.zeros(X.shape[1])
    for j, column in distributions(X):
        result[j] = column.without_outliers().typical_difference
    return result


def have_unit_length(X: Matrix) -> bool:
    """Tell whether rows have length 1 or 0, as TF-IDF and many embeddings do."""
    lengths = row_norms(X)
    return bool(np.allclose(lengths[lengths > 0], 1, rtol=0, atol=1e-3))


def _are_orthogonal(X: Matrix, columns: _Summary) -> bool:
    """Tell whether the first columns are exactly orthogonal, as a PCA's are."""
    if sparse.issparse(X) or min(X.shape) < 2:
        return False
    first = X[:, :4].astype(np.float64)
    gram = first.T @ first
    lengths = np.sqrt(gram.diagonal())
    # Independent columns of mean 0 have cosines of about 1 / sqrt(n).
    limit = min(1e-5, 1e-3 / np.sqrt(len(X))) * np.outer(lengths, lengths)
    # One-hot columns and a designed experiment's are orthogonal too, but repeat values.
    is_continuous = 2 * len(np.unique(first[:200, :2])) > first[:200, :2].size
    if not (is_continuous and (np.abs(np.triu(gram, 1)) < limit).all()):
        return False
    # Raw columns may follow. Rounding leaves the late components less exact.
    rest = np.flatnonzero(columns.spread > 1e-6 * columns.spread[0])[4:]
    cosines = (first / lengths).T @ X[:, rest] / np.linalg.norm(X[:, rest], axis=0)
    return bool((np.abs(cosines) < 0.02 / np.sqrt(len(X))).all())


def _have_a_spectrum(columns: _Summary) -> bool:
    """Tell whether columns are centred and shrink gently, as a PCA's do on any rows."""
    spread = columns.spread
    if len(spread) < _MIN_SORTED or not 1 < spread[0] / (spread[-1] or np.inf) < 100:
        return False
    # The first component of data that was not centred is not.
    is_centred = (np.abs(columns.mean) < spread / 4)[1:].mean() > 0.9
    order = np.corrcoef(rankdata(-spread), np.arange(len(spread)))[0, 1]
    return bool(is_centred and order > 0.95)


def _are_pixels(columns: _Summary) -> bool:
    """Tell whether a quarter of the columns span about the whole range of the data."""
    whole = columns.high.max() - columns.low.min()
    spans = columns.is_number & (columns.high - columns.low >= 0.9 * whole)
    return bool(len(spans) >= _MIN_NUMBERS and spans.mean() >= 0.25)


def _are_small_counts(columns: _Summary) -> bool:
    """Tell whether all columns run from 0 to a few, as short texts' word counts do."""
    least = np.where(columns.is_number, 2, 0)
    is_count = (columns.low == 0) & (columns.high % 1 == 0) & (columns.high >= least)
    return bool(is_count.all() and columns.spread.max() < 2.5)


def _units_of_strays(X: Matrix, columns: _Summary, usual: float) -> Array | None:
    """Bring the few columns that do not share the unit to the `usual` spread."""
    # A column that seldom varies may be a rare word, or a unit that seldom fires.
    is_small = (columns.spread < usual / _STRAY_RATIO) & (columns.differing > 0.5)
    strays = np.flatnonzero(is_small | (columns.spread > usual * _STRAY_RATIO))
    if not strays.size:
        return None
    units = np.ones(X.shape[1])
    units[strays] = typical_differences(X[:, strays]) / usual
    return units


def _standard_units(X: Matrix, columns: _Summary) -> Array:
    """Return a number's standard deviation, a flag's step and a constant's size."""
    units = np.where(
        columns.differing > 0, columns.high - columns.low, np.abs(columns.high)
    ).astype(np.float64)
    numbers = np.flatnonzero(columns.is_number)
    for i, column in distributions(X[:, numbers]):
        column = column.without_outliers()
        is_flag = len(column.values) < 3
        units[numbers[i]] = column.typical_difference if is_flag else column.std
    return np.where(units > 0, units, 1)


def divide_columns(X: Matrix, units: Array | None) -> Matrix:
    """Return `X` in `units`, with its container and precision."""
    if units is None:
        return X
    if sparse.issparse(X):
        X = sparse.csr_array(X)
        return sparse.csr_array(
            (X.data / units[X.indices], X.indices, X.indptr), X.shape
        )
    return dense(X) / units.astype(X.dtype)
