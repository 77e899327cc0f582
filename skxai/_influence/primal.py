"""The exact inverse of a Hessian with fewer weights than rows."""

from collections.abc import Iterable
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from .._kernels import paired_inner
from .._models.objective import Objective
from .._utils.blocks import runs
from .._utils.typing import Array, Matrix
from .cholesky import inverse_factor
from .hessian import ExactInverse, Leverage, row_blocks, weighted_gram

# The mean variance inflation up to which single precision gives M_i to about 1e-5.
_MAX_INFLATION = 1e5


class Primal(ExactInverse):
    """A Cholesky factor of H itself."""

    def __init__(
        self,
        objective: Objective,
        ridge: Array,
        gauge: Array,
        jitter: Array,
        verbose: int,
    ) -> None:
        super().__init__(objective, ridge, verbose)
        width, n_outputs = ridge.shape
        hessian: Array = np.zeros((n_outputs, width, n_outputs, width))
        for a, b in self._pairs("curvature"):
            hessian[a, :, b] = weighted_gram(self.design, objective.curvature(a, b))
            hessian[a, range(width), b, range(width)] += gauge
        hessian = hessian.reshape(ridge.size, ridge.size)
        hessian.flat[:: ridge.size + 1] += ridge.T.ravel()
        self._diagonal = hessian.diagonal().copy()
        self._factor = inverse_factor(hessian)
        self._is_triangular = True
        if jitter.any():
            self._drop_null_space(jitter.T.ravel())

    def _pairs(self, title: str) -> Iterable[tuple[int, int]]:
        outputs = range(self.ridge.shape[1])
        return self.progress(list(combinations_with_replacement(outputs, 2)), title)

    def _drop_null_space(self, jitter: Array) -> None:
        """Make it the pseudo-inverse, as solvers give collinear weights least norm."""
        is_null = np.square(self._factor) @ jitter > 0.5
        if is_null.any():
            null = np.linalg.qr(self._factor[is_null].T)[0]
            is_weight = self.objective.is_weight.T.ravel()
            rest = self._factor[~is_null]
            shares = np.linalg.pinv(null * is_weight[:, None])
            self._factor, self._is_triangular = rest - rest @ shares.T @ null.T, False

    def solve(self, V: Array) -> Array:
        width, n_outputs, m = V.shape
        flat = V.swapaxes(0, 1).reshape(-1, m)
        flat = self._factor.T @ (self._factor @ flat)
        return flat.reshape(n_outputs, width, m).swapaxes(0, 1)

    def _one_response(self) -> Array:
        """Return M_i for one output, as a sum of squares, which nothing cancels."""
        X, (n, width) = self.design, self.design.shape
        inflation = np.square(self._factor).sum(axis=0) @ self._diagonal / width
        if n < max(20 * width, 2**26 / width**2) or inflation > _MAX_INFLATION:
            return self._whitened_norms(X, np.float64)
        # Rounding in a small leverage all but vanishes from 1 - h_i.
        with np.errstate(all="ignore"):
            response = self._whitened_norms(X, np.float32)
            large = np.flatnonzero(~(response * self.root[:, 0, 0] ** 2 < 0.1))
        response[large] = self._whitened_norms(X[large], np.float64)
        return response

    def _whitened_norms(self, X: Matrix, dtype: DTypeLike) -> Array:
        factor, norms = self._factor.astype(dtype, copy=False), np.zeros(X.shape[0])
        # A triangle's upper bands need only the first columns of X.
        is_banded = self._is_triangular and not sparse.issparse(X)
        bands = runs(
            len(factor), max(48, len(factor) // 4) if is_banded else len(factor)
        )
        parts = [
            factor[band, : band.stop if is_banded else None].T.copy() for band in bands
        ]
        for rows in self.progress(row_blocks(*X.shape), "leverages"):
            block = X[rows].astype(dtype, copy=False)
            for part in parts:
                white = (block[:, : len(part)] if is_banded else block) @ part
                norms[rows] += paired_inner(white, white)
        return norms

    def _leverage(self) -> Leverage:
        width, n_outputs = self.ridge.shape
        if n_outputs == 1:
            return self._with_remainder(self._one_response()[:, None, None])
        response = np.empty(self.root.shape)
        outputs = runs(self.ridge.size, width)
        for a, b in self._pairs("leverages"):
            below = self._factor[outputs[b].start * self._is_triangular :]
            block = below[:, outputs[a]].T @ below[:, outputs[b]]
            for rows in row_blocks(len(response), width):
                X = self.design[rows]
                response[rows, a, b] = response[rows, b, a] = paired_inner(X, X @ block)
        return self._with_remainder(response)
