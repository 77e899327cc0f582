"""An approximation P of a convex objective's Hessian, whose inverse is cheap.

P has a block for each output, and none between outputs. In it the columns that most
rows use keep their whole Gram matrix, as they are the ones that correlate. The rest
keep their diagonal, after centring: that is, eliminating the last column, which is the
intercept if there is one.
"""

from collections.abc import Iterator
from copy import copy

import numpy as np
from scipy import sparse

from .._kernels import paired_inner
from .._models.objective import Objective
from .._utils.parallel import with_progress
from .._utils.rows import dense
from .._utils.scaling import divide_columns
from .._utils.typing import Array, Matrix
from .cholesky import inverse_factor
from .hessian import JITTER, row_blocks, transposed

_MAX_WIDTH, _MAX_CELLS = 4096, 2**26
# Added to the blocks' diagonal, to outweigh the rounding in their Gram matrices.
_SHIFT = 1e-5
# Columns whose curvatures sum to this many penalties spread few eigenvalues of P⁻¹ H.
_WEAK_TRACE = 20


def block_width(objective: Objective) -> int:
    """Count the most columns that keep their Gram matrix."""
    X, (width, n_outputs) = objective.design, objective.coef.shape
    most = min(width, _MAX_WIDTH, int(np.sqrt(_MAX_CELLS / n_outputs)))
    if most == width and not sparse.issparse(X):
        return width
    # Then the blocks cost about as much as a few solves.
    return int(np.clip(np.sqrt(400 * X.size / X.shape[0]), 1, most))


def _block_columns(objective: Objective, diagonal: Array) -> Array:
    """Choose them: the last, and those with the most rows or the most curvature."""
    X, size = objective.design, block_width(objective)
    if sparse.issparse(X):
        strengths = np.bincount(X.indices, None, len(diagonal)).astype(float)
    else:
        penalties = np.clip(objective.ridge, JITTER * diagonal, diagonal)
        strengths = (diagonal / penalties - 1).max(axis=1)
        weakest = int(np.sort(strengths).cumsum().searchsorted(_WEAK_TRACE))
        size = min(max(len(diagonal) - weakest, 64), size)
    strengths[-1] = np.inf
    return np.sort(np.argsort(-strengths)[:size])


class Preconditioner:
    """P⁻¹, for the Hessian whose whole `diagonal` is given."""

    def __init__(self, objective: Objective, diagonal: Array, verbose: int) -> None:
        X, curvatures = objective.design, objective.curvatures()
        width, n_outputs = diagonal.shape
        self._columns = _block_columns(objective, diagonal)
        self._design, self._verbose = X, verbose

        # In these units, products do not overflow single precision.
        scales, most = (
            np.sqrt(diagonal[self._columns].max(axis=1)),
            curvatures.max() or 1,
        )
        self._units = scales / np.sqrt(most)
        roots = np.sqrt(curvatures.T / most).astype(np.float32)
        size = len(self._columns)
        self._factors = np.zeros((n_outputs, size, size))
        for rows, block in self._blocks("curvature"):
            for gram, own in zip(self._factors, roots[:, rows], strict=True):
                scaled = block * own[:, None]
                gram += scaled.T @ scaled
        for gram, own in zip(self._factors, diagonal[self._columns].T, strict=True):
            np.fill_diagonal(gram, own / scales**2 * (1 + _SHIFT * np.sqrt(size)))
            gram[:] = inverse_factor(gram) / scales

        #: The other columns' means and inverse variances, with zeros for the block's.
        self._means = self._inverse = np.empty(0)
        if size < width:
            coupling = X.T @ (curvatures * dense(X[:, [-1]]))
            self._means = coupling / diagonal[-1]
            variances = diagonal - coupling * self._means
            self._inverse = 1 / np.maximum(variances, _SHIFT * diagonal)
            self._means[self._columns] = self._inverse[self._columns] = 0

    def _blocks(self, title: str) -> Iterator[tuple[slice, Array]]:
        X, columns = self._design, self._columns
        X = X if len(columns) == X.shape[1] else X[:, columns]
        for rows in with_progress(row_blocks(*X.shape), title, self._verbose):
            block = X[rows].astype(np.float32)
            yield rows, dense(divide_columns(block, self._units.astype(np.float32)))

    def in_single_precision(self) -> "Preconditioner":
        """Return a copy that keeps to float32."""
        twin = copy(self)
        for name in "_factors", "_means", "_inverse":
            setattr(twin, name, getattr(self, name).astype(np.float32))
        return twin

    def __call__(self, V: Array) -> Array:
        """Multiply (features, outputs, columns) values by P⁻¹."""
        block = V[self._columns].swapaxes(0, 1)
        block = transposed(self._factors) @ (
            self._factors @ np.ascontiguousarray(block)
        )
        if not len(self._means):
            return np.ascontiguousarray(block.swapaxes(0, 1))
        U = self._means[:, :, None] * -V[-1]
        U += V
        U *= self._inverse[:, :, None]
        if V.shape[1] == 1:  # for BLAS
            block[:, -1] -= self._means.T @ U[:, 0]
        else:
            block[:, -1] -= np.einsum("dk,dkm->km", self._means, U)
        U[self._columns] = block.swapaxes(0, 1)
        return U

    def responses(self, directions: Array) -> Array:
        """Return x_iᵀ P⁻¹ x_i, which is diagonal, times each row's direction."""
        X: Matrix = self._design
        result = np.zeros(directions.shape)
        whitening = transposed(self._factors * self._units).astype(np.float32)
        for rows, block in self._blocks("leverages"):
            for k, own in enumerate(whitening):
                needed = np.flatnonzero(directions[rows, k])
                white = (block if len(needed) == len(block) else block[needed]) @ own
                result[rows][needed, k] = paired_inner(white, white)
        if len(self._means):
            last, weighted = dense(X[:, [-1]]), self._means * self._inverse
            result += (X.power(2) if sparse.issparse(X) else X**2) @ self._inverse
            result += last * (
                last * (weighted * self._means).sum(0) - X @ (2 * weighted)
            )
        return result * directions
