r"""Inverses of the Hessian of a convex objective.

With features x_i, and L_i L_iᵀ the Hessian of row i's loss by its K outputs,

    H = sum_i (x_i x_iᵀ ⊗ L_i L_iᵀ) + diag(ridge).

Parameter vectors have shape (features, K, columns).
"""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._kernels import inner
from .._models.objective import Objective
from .._utils.blocks import runs
from .._utils.parallel import with_progress
from .._utils.rows import dense
from .._utils.typing import Array, Matrix

_BLOCK_CELLS = 2**19
#: Added, relative to the diagonal, where nothing else keeps H from being singular.
JITTER = 1e-12
#: A bound on the relative error of an exact solve.
PRECISION = 3e-8


class Leverage(NamedTuple):
    """How much each row's outputs follow its own loss. Both are (rows, K, K)."""

    #: M_i = x_iᵀ H⁻¹ x_i
    response: Array
    #: I - L_iᵀ M_i L_i, which is 1 - h_i for one output.
    remainder: Array


class Removal(NamedTuple):
    """One Newton step without each row. All but the last are (rows, K)."""

    #: The move of the row's own outputs under the classic formula, and under this step.
    classic_step: Array
    step: Array
    #: What stands for the row's residual once its curvature is gone too.
    forces: Array
    #: 1 - h_i, in the direction of the residual.
    remainder: Array


class InverseHessian(ABC):
    """The inverse of an objective's H, with `ridge` for its penalty's curvature."""

    #: The most rows that are worth a `solve` each.
    max_solves: int | None = None
    #: The most columns that gain from being solved together.
    max_columns = 512

    def __init__(self, objective: Objective, ridge: Array, verbose: int) -> None:
        self.objective, self.design, self.ridge = objective, objective.design, ridge
        self.progress = partial(with_progress, verbose=verbose)

    @abstractmethod
    def solve(self, V: Array) -> Array:
        """Return H⁻¹ V."""

    def cross(self, rows: Array) -> Array:
        """Return x_iᵀ H⁻¹ x_j for every row i and the j in `rows`, for one output."""
        X, result = self.design, np.empty((self.design.shape[0], len(rows)))
        for run in runs(len(rows), 2**22 // X.shape[1]):
            result[:, run] = X @ self.solve(dense(X[rows[run]]).T[:, None])[:, 0]
        return result

    def solve_to(self, V: Array, tol: float) -> Array:
        """Solve to this relative residual or a smaller one, whatever the user's."""
        return self.solve(V)

    @cached_property
    def sharper(self) -> "InverseHessian | None":
        """The inverse to take scores from, if this one is too rough for them."""
        return None

    @abstractmethod
    def removal(self, residuals: Array, drift: Array) -> Removal:
        """Remove each row, whose outputs also `drift` as its share of penalty goes."""


class ExactInverse(InverseHessian):
    """An inverse that knows each row's leverage in full."""

    @property
    def root(self) -> Array:
        return self.objective.root

    @abstractmethod
    def _leverage(self) -> Leverage: ...

    @cached_property
    def leverage(self) -> Leverage:
        return self._leverage()

    def removal(self, residuals: Array, drift: Array) -> Removal:
        (response, remainder), L, r = self.leverage, self.root, residuals[:, :, None]
        classic = times(response, r) + drift[:, :, None]
        pushed = times(transposed(L), classic)
        if r.shape[1] == 1:
            left = np.maximum(remainder[:, 0, 0], JITTER)
            forces = r + L * pushed / left[:, None, None]
        else:
            lifted = remainder + JITTER * np.eye(r.shape[1])
            forces = r + L @ np.linalg.solve(lifted, pushed)
            sizes = np.linalg.norm([r, forces], axis=(2, 3)) + 1e-300
            left = sizes[0] / sizes[1]
        step = classic + times(response, forces - r)
        return Removal(classic[..., 0], step[..., 0], forces[..., 0], left)

    def _with_remainder(self, response: Array) -> Leverage:
        return Leverage(
            response,
            np.eye(response.shape[1])
            - times(transposed(self.root), times(response, self.root)),
        )


def times(A: Array, B: Array) -> Array:
    """Multiply stacks of small matrices. `matmul` is slow where they are 1 x 1."""
    return A * B if A.shape[2] == 1 else A @ B


def transposed(A: Array) -> Array:
    """Transpose a stack of matrices."""
    return A.swapaxes(1, 2)


def apply(X: Matrix, V: Array) -> Array:
    """Multiply a matrix into the first axis of a 3-D array."""
    return (X @ V.reshape(len(V), V.shape[1] * V.shape[2])).reshape(
        X.shape[0], *V.shape[1:]
    )


def gram_diagonal(X: Matrix, weights: Array) -> Array:
    """Return the diagonal of Xᵀ diag(w) X, for each column w of `weights`."""
    if sparse.issparse(X):
        return X.power(2).T @ weights
    blocks = row_blocks(*X.shape)
    return np.sum([np.square(X[rows]).T @ weights[rows] for rows in blocks], axis=0)


def row_blocks(n: int, width: int) -> list[slice]:
    """Split rows of this width into runs that stay in the cache."""
    return runs(n, max(256, _BLOCK_CELLS // max(width, 1)))


def weighted_gram(X: Matrix, weights: Array) -> Array:
    """Return Xᵀ diag(weights) X, for weights of one sign."""
    sign, roots = np.sign(weights.sum()), np.sqrt(np.abs(weights))[:, None]
    if sparse.issparse(X):
        scaled = X.multiply(roots).T.tocsr()
        return sign * inner(scaled, scaled)
    if (weights == weights[:1]).all():
        return weights[0] * (X.T @ X)
    gram = np.zeros((X.shape[1], X.shape[1]))
    for rows in row_blocks(len(X), min(X.shape[1], 256)):
        scaled = X[rows] * roots[rows]
        gram += scaled.T @ scaled
    return sign * gram
