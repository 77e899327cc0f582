"""Adding noise to rows of any kind, so that a model can still take them.

Only floats can hold Gaussian noise as it is. Any other cell takes a value that one of
the rows has, so its dtype, its bounds and a code's meaning are kept.
"""

from collections.abc import Mapping
from datetime import date, datetime
from decimal import Decimal
from numbers import Real

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from .._utils.rows import is_frame, n_rows
from .._utils.tables import (
    column_arrays,
    declared_categories,
    float_columns,
    gather,
    is_missing,
    with_columns,
)
from .._utils.typing import Array, Rows


class Perturbation:
    """Noise of `noise` standard deviations. `is_possible` tells if any rows took it."""

    def __init__(self, noise: float, rng: np.random.RandomState) -> None:
        self._noise, self._rng, self.is_possible = noise, rng, False

    def __call__(self, X: Rows) -> Rows:
        if isinstance(X, Mapping):
            return {key: self(field) for key, field in X.items()}
        if sparse.issparse(X):
            X = X.astype(np.float64)
            spread = np.sqrt(mean_variance_axis(X, axis=0)[1])[X.indices]
            X.data += self._gaussian(spread, X.data.shape)
            return X
        if is_frame(X):
            return self._table(X)
        if all(isinstance(row, str) for row in X):
            return self._without_words(X)
        if isinstance(X, list) and isinstance(X[0], Mapping):
            return self._records(X)
        X = np.asarray(X)
        if X.dtype.kind == "f":
            return (X + self._gaussian(_spread(X), X.shape)).astype(X.dtype)
        if X.ndim > 2 and X.dtype.kind in "biu":
            seen = np.unique(X)
            return seen[self._nearby(X, seen)]
        return self._table(X.reshape(len(X), -1)).reshape(X.shape)

    def _gaussian(self, spread: Array, shape: tuple[int, ...]) -> Array:
        self.is_possible |= bool(np.any(spread))
        return self._noise * spread * self._rng.normal(size=shape)

    def _nearby(self, numbers: Array, seen: Array) -> Array:
        """Add noise, and return positions among the sorted values `seen`.

        Rounding is at random, or faint noise would be lost.
        """
        moved = numbers + self._gaussian(_spread(numbers), numbers.shape)
        places = np.interp(moved, seen.astype(np.float64), np.arange(len(seen)))
        return (places + self._rng.random_sample(places.shape)).astype(np.intp)

    def _table(self, X: Rows) -> Rows:
        columns, replaced = column_arrays(X), {}
        sources = np.tile(np.arange(n_rows(X)), (len(columns), 1))
        is_float, is_category = float_columns(X), declared_categories(X)
        for j, column in enumerate(columns):
            if is_float[j]:
                replaced[j] = self(column.astype(np.float64))
            elif not is_category[j] and _is_prose(column):
                replaced[j] = self._without_words(column)
            else:
                sources[j] = self._sources(column, is_category=is_category[j])
        return with_columns(gather(X, sources), replaced)

    def _sources(self, column: Array, *, is_category: bool = False) -> Array:
        """Return the row whose value each cell takes."""
        rows = np.arange(len(column))
        numbers = None if is_category else _as_numbers(column)
        if numbers is None:
            self.is_possible |= len(set(map(repr, column))) > 1
            is_redrawn = self._rng.random_sample(len(rows)) < self._noise
            return np.where(is_redrawn, self._rng.permutation(rows), rows)
        present = np.flatnonzero(np.isfinite(numbers))
        if len(present):
            seen, first = np.unique(numbers[present], return_index=True)
            rows[present] = present[first[self._nearby(numbers[present], seen)]]
        return rows

    def _records(self, X: list[Mapping[str, object]]) -> list[dict[str, object]]:
        records = [dict(record) for record in X]
        for key in dict.fromkeys(key for record in X for key in record):
            having = [record for record in records if key in record]
            column = np.fromiter((record[key] for record in having), object)
            for record, cell in zip(having, self._table(column[:, None]), strict=True):
                record[key] = cell[0]
        return records

    def _without_words(self, texts: Rows) -> list[str]:
        shorter = list(texts)
        for i, text in enumerate(shorter):
            if isinstance(text, str):
                words = text.split()
                self.is_possible |= len(words) > 1
                n_kept = max(1, len(words) - max(1, round(self._noise * len(words))))
                kept = sorted(self._rng.permutation(len(words))[:n_kept])
                shorter[i] = " ".join(words[k] for k in kept)
        return shorter


def _spread(X: Array) -> Array:
    return np.ma.filled(np.ma.masked_invalid(X).std(axis=0, dtype=np.float64), 0)


def _is_prose(column: Array) -> bool:
    """Tell free text from categories, whose names may have several words too."""
    texts = {x for x in column.tolist() if isinstance(x, str) and " " in x}
    return len(texts) > len(column) / 2


def _as_numbers(column: Array) -> Array | None:
    """Return numbers, booleans or times as floats, with NaN for missing ones."""
    if column.dtype.kind in "Mm":
        return np.where(np.isnat(column), np.nan, column.astype(np.int64))
    if column.dtype.kind in "biuf":
        return column.astype(np.float64)
    cells = [np.nan if np.ndim(x) == 0 and is_missing(x) else x for x in column]
    cells = [x.timestamp() if isinstance(x, datetime) else x for x in cells]
    cells = [x.toordinal() if isinstance(x, date) else x for x in cells]
    is_number = all(isinstance(x, Real | Decimal | np.bool_) for x in cells)
    return np.array(cells, dtype=np.float64) if is_number else None
