"""The design matrix of a linear model."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ..._utils.rows import dense, stack
from ..._utils.typing import Array, Matrix


@dataclass(frozen=True)
class LinearFeatures:
    """The input columns that the fit can move, centred where that changes nothing."""

    width: int
    columns: Array
    center: Array
    has_intercept: bool
    is_sparse: bool
    #: Columns that no training row uses, but whose weights a changed row would move.
    unseen: Array

    def __call__(self, X: Matrix) -> Matrix:
        if len(self.columns) < self.width:
            X = X[:, self.columns]
        n, width = X.shape
        if self.is_sparse:
            ones = np.ones((n, int(self.has_intercept)))
            return stack([sparse.csr_array(X, dtype=np.float64), ones], axis=1)
        features = np.empty((n, width + self.has_intercept))
        np.subtract(dense(X), self.center, out=features[:, :width])
        features[:, width:] = 1
        return features

    def slope(self, row: Matrix, vectors: Array) -> Array:
        slopes = np.zeros((self.width, vectors.shape[1]))
        slopes[self.columns] = vectors[: len(self.columns)]
        return slopes

    def unseen_slope(self, row: Matrix, queries: Matrix) -> Array:
        return (dense(queries) * self.unseen).T

    def as_weights(self, vectors: Array) -> Array:
        """Turn vectors over the features into the input's weights, then intercepts."""
        intercepts = (
            vectors[-1] - self.center @ vectors[:-1]
            if self.has_intercept
            else 0 * vectors[0]
        )
        return np.vstack([self.slope(None, vectors), intercepts])


def used_columns(X: Matrix) -> Array:
    """Return a mask of the columns that are not all zero."""
    if sparse.issparse(X):
        return np.bincount(X.indices, X.data != 0, X.shape[1]) > 0
    used = X[:100].any(axis=0)  # which settles most, without a pass over every row
    used[~used] = X[:, ~used].any(axis=0)
    return used
