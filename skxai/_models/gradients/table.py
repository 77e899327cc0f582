"""A table as points in a vector space, and back, for models that are only called."""

from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from ..._utils.rows import dense, is_frame, stack
from ..._utils.tables import is_missing
from ..._utils.typing import Array, Matrix, Rows


def typical_differences(X: Matrix) -> Array:
    """Return each column's root mean square difference between rows that differ.

    For continuous numbers it is proportional to the standard deviation. Unlike
    that, it is 1 for any 0/1 column, so rare categories and words do not dominate.
    Missing values are left out, and a constant column gets 0.
    """
    X = sparse.csc_array(X)
    result = np.zeros(X.shape[1])
    for column in np.flatnonzero(np.diff(X.indptr)):
        stored = X.data[X.indptr[column] : X.indptr[column + 1]]
        values, counts = np.unique(stored[np.abs(stored) > 0], return_counts=True)
        zeros = X.shape[0] - counts.sum() - np.isnan(stored).sum()
        values, counts = np.append(values, 0), np.append(counts, zeros)
        if np.count_nonzero(counts) > 1:
            share = counts / counts.sum()
            variance = share @ np.square(values - share @ values)
            result[column] = np.sqrt(2 * variance / (1 - share @ share))
    return result


class TableEmbedding:
    """Numbers, then a flag for each that can be missing, then one-hot categories.

    `decode` maps any point, not just an encoded row, to a row that the model takes.
    """

    def __init__(self, X: Rows, categorical: Array | None, *, rescale: bool) -> None:
        self._row_shape = X.shape[1:]
        self._is_sparse = sparse.issparse(X)
        self._frame = nw.from_native(X) if is_frame(X) else None
        X = self._flat(X)
        mask = np.zeros(X.shape[1], dtype=bool)
        if self._frame is not None:
            mask |= [not (t.is_numeric() or t == nw.Boolean) for t in X.schema.dtypes()]
        if categorical is not None:
            mask |= categorical
        self._numeric = np.flatnonzero(~mask)
        self._levels = {
            j: _levels(self._column(X, j)) for j in np.flatnonzero(mask).tolist()
        }
        self._examples = {
            j: self._column(X, j)[[row for row, _ in levels.values()]]
            for j, levels in self._levels.items()
        }

        numbers = self._numbers(X)
        differences = typical_differences(numbers)
        # Where scale means nothing, a constant column has no unit and is dropped.
        self._scale = differences if rescale else np.ones_like(differences)
        self._inverse = 1 / np.where(self._scale > 0, self._scale, np.inf)
        self._gappy = np.flatnonzero(np.isnan(np.asarray(numbers.sum(axis=0)).ravel()))
        self._fill = _means(numbers)
        n_flags = len(self._gappy) + sum(map(len, self._levels.values()))
        #: The typical difference between rows along each axis of the space.
        self.spread = np.append(differences * self._inverse, np.ones(n_flags))

    def _flat(self, X: Rows) -> Any:
        if self._frame is not None and not is_frame(X):
            columns = dict(zip(self._frame.columns, dense(X).T, strict=True))
            return nw.from_dict(columns, backend=self._frame.implementation)
        if is_frame(X):
            return (
                nw.from_native(X).to_numpy()
                if self._frame is None
                else nw.from_native(X)
            )
        return X if X.ndim == 2 else X.reshape(len(X), -1)

    def _column(self, X: Any, j: int) -> Any:
        return X[:, int(j)] if self._frame is not None else dense(X[:, [j]]).ravel()

    def _numbers(self, X: Any) -> Matrix:
        if self._frame is not None:
            columns = [X[:, int(j)].cast(nw.Float64).to_numpy() for j in self._numeric]
            X = np.column_stack([np.empty((len(X), 0)), *columns])
        elif self._levels:
            X = X[:, self._numeric]
        return check_array(
            X,
            accept_sparse="csr",
            dtype=np.float64,
            ensure_all_finite="allow-nan",
            ensure_min_features=0,
        )

    def encode(self, X: Rows) -> Matrix:
        """Return the points for rows `X`, sparse if the training rows were."""
        X = self._flat(X)
        numbers = self._numbers(X)
        flags = [np.isnan(dense(numbers[:, self._gappy]))]
        for j, levels in self._levels.items():
            codes = [levels.get(key, (0, -1))[1] for key in _keys(self._column(X, j))]
            flags.append(np.array(codes)[:, None] == np.arange(len(levels)))
        if self._is_sparse:
            numbers = sparse.csr_array(numbers, copy=True)
            gaps = np.isnan(numbers.data)
            numbers.data[gaps] = self._fill[numbers.indices[gaps]]
        else:
            numbers = np.where(np.isnan(numbers := dense(numbers)), self._fill, numbers)
        return stack([numbers * self._inverse, *flags], axis=1).astype(np.float64)

    def decode(self, points: Matrix) -> Rows:
        """Return the rows nearest to `points`, in the training rows' container."""
        n_numeric = len(self._numeric)
        if self._is_sparse and points.shape[1] == n_numeric:
            rows = sparse.csr_matrix(points * self._scale)
            rows.indices, rows.indptr = map(np.int32, (rows.indices, rows.indptr))
            return rows
        sizes = [n_numeric, len(self._gappy), *map(len, self._levels.values())]
        numbers, missing, *one_hots = np.split(dense(points), np.cumsum(sizes)[:-1], 1)
        numbers = np.where(self._scale > 0, numbers * self._scale, self._fill)
        numbers[:, self._gappy] = np.where(
            missing > 0.5, np.nan, numbers[:, self._gappy]
        )
        if self._frame is None and not self._levels:
            return numbers.reshape(-1, *self._row_shape)
        columns = dict(zip(self._numeric.tolist(), numbers.T, strict=True))
        for (j, examples), one_hot in zip(
            self._examples.items(), one_hots, strict=True
        ):
            columns[j] = examples[one_hot.argmax(axis=1)]
        ordered = [columns[j] for j in range(len(columns))]
        if self._frame is None:
            return np.column_stack(ordered)
        for j in self._levels:
            ordered[j] = nw.maybe_reset_index(ordered[j]).to_native()
        named = dict(zip(self._frame.columns, ordered, strict=True))
        return nw.from_dict(named, backend=self._frame.implementation).to_native()


def _keys(column: Any) -> list[Any]:
    """List a column's values, with None for each kind of missing value."""
    values = column.to_list() if isinstance(column, nw.Series) else column.tolist()
    return [None if is_missing(value) else value for value in values]


def _levels(column: Any) -> dict[Any, tuple[int, int]]:
    """Map each category to a row that has it, and to its position."""
    rows = {key: row for row, key in enumerate(_keys(column))}
    return {key: (rows[key], i) for i, key in enumerate(sorted(rows, key=str))}


def _means(X: Matrix) -> Array:
    """Return the column means, leaving out missing values."""
    gaps = np.asarray((X != X).sum(axis=0)).ravel()
    X = sparse.csr_array(X, copy=True)
    np.nan_to_num(X.data, copy=False)
    return X.sum(axis=0) / np.maximum(X.shape[0] - gaps, 1)
