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

from .._kernels import inner, paired_inner
from .._models.objective import Objective
from .._utils.blocks import runs
from .._utils.parallel import with_progress
from .._utils.rows import dense
from .._utils.scaling import divide_columns
from .._utils.typing import Array, Matrix
from .cholesky import inverse_factor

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
        self._progress = partial(with_progress, verbose=verbose)

    @abstractmethod
    def solve(self, V: Array) -> Array:
        """Return H⁻¹ V."""

    def solve_closely(self, V: Array) -> Array:
        """Do the same to within `PRECISION`, whatever the user's tolerance."""
        return self.solve(V)

    @cached_property
    def sharper(self) -> "InverseHessian | None":
        """The inverse to take scores from, if this one is too rough for them."""
        return None

    @abstractmethod
    def removal(self, residuals: Array, drift: Array) -> Removal:
        """Remove each row, whose outputs also `drift` as its share of penalty goes."""


class _ByLeverage(InverseHessian):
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


def row_blocks(n: int, width: int) -> list[slice]:
    """Split rows of this width into runs that stay in the cache."""
    return runs(n, max(256, _BLOCK_CELLS // max(width, 1)))


def _weighted_gram(X: Matrix, weights: Array) -> Array:
    """Return Xᵀ diag(weights) X, for weights of one sign."""
    sign, roots = np.sign(weights.sum()), np.sqrt(np.abs(weights))[:, None]
    if sparse.issparse(X):
        scaled = X.multiply(roots).T.tocsr()
        return sign * inner(scaled, scaled)
    gram = np.zeros((X.shape[1], X.shape[1]))
    for rows in row_blocks(len(X), min(X.shape[1], 256)):
        scaled = X[rows] * roots[rows]
        gram += scaled.T @ scaled
    return sign * gram


class Primal(_ByLeverage):
    """A Cholesky factor of H itself, for fewer features than rows."""

    def __init__(
        self,
        objective: Objective,
        ridge: Array,
        gauge: Array,
        jitter: Array,
        verbose: int,
    ) -> None:
        super().__init__(objective, ridge, verbose)
        design, root = self.design, self.root
        width, n_outputs = ridge.shape
        curvature = times(root, transposed(root))
        hessian: Array = np.zeros((n_outputs, width, n_outputs, width))
        for a, b in zip(*np.triu_indices(n_outputs), strict=True):
            hessian[a, :, b] = _weighted_gram(design, curvature[:, a, b])
            hessian[a, range(width), b, range(width)] += gauge
        hessian = hessian.reshape(ridge.size, ridge.size)
        hessian.flat[:: ridge.size + 1] += ridge.T.ravel()
        self._factor = inverse_factor(hessian)
        self._is_triangular = True
        if jitter.any():
            self._drop_null_space(jitter.T.ravel())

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

    def _leverage(self) -> Leverage:
        width, n_outputs = self.ridge.shape
        response = np.empty(self.root.shape)
        if n_outputs == 1:  # as a sum of squares, which nothing cancels
            whitening = np.ascontiguousarray(self._factor.T)
            for rows in row_blocks(len(response), width):
                white = self.design[rows] @ whitening
                response[rows, 0, 0] = paired_inner(white, white)
            return self._with_remainder(response)
        outputs = runs(self.ridge.size, width)
        for a, b in zip(*np.triu_indices(n_outputs), strict=True):
            below = self._factor[outputs[b].start * self._is_triangular :]
            block = below[:, outputs[a]].T @ below[:, outputs[b]]
            for rows in row_blocks(len(response), width):
                X = self.design[rows]
                response[rows, a, b] = response[rows, b, a] = paired_inner(X, X @ block)
        return self._with_remainder(response)


class Dual(_ByLeverage):
    """A factor of G = I + Lᵀ X ridge⁻¹ Xᵀ L, for fewer rows than features.

    Woodbury's identity needs every weight to be penalised. So a free intercept is
    lent a penalty, which a second use of the identity takes away again.
    """

    def __init__(self, objective: Objective, ridge: Array, verbose: int) -> None:
        super().__init__(objective, ridge, verbose)
        design, root, free_intercept = self.design, self.root, objective.free_intercept
        n_outputs = ridge.shape[1]
        self._curved = np.flatnonzero(root.any(axis=(1, 2)))
        self._X, self._L = design[self._curved], root[self._curved]
        self._penalty = ridge[:, :1].copy()
        if free_intercept:
            self._penalty[-1] = np.square(root).sum() / n_outputs / 100
        self._scaled = divide_columns(self._X, self._penalty[:, 0])

        gram = inner(self._scaled, self._X)
        if n_outputs == 1:
            gram *= self._L[:, 0]
            gram *= self._L[:, 0].T
        else:
            stacked = transposed(self._L).reshape(-1, n_outputs)
            overlap = (stacked @ stacked.T).reshape(
                len(gram), n_outputs, len(gram), n_outputs
            )
            overlap *= gram[:, None, :, None]
            gram = overlap.reshape(len(stacked), len(stacked))
        gram.flat[:: len(gram) + 1] += 1
        self._factor = inverse_factor(gram)

        self._border = np.zeros((*ridge.shape, 0))
        if free_intercept:
            unit = np.zeros((*ridge.shape, n_outputs))
            unit[-1] = np.eye(n_outputs)
            columns = self.solve(unit)
            lent = self._penalty[-1, 0]
            values, vectors = np.linalg.eigh(np.eye(n_outputs) / lent - columns[-1])
            # Shifting all of a softmax's intercepts together changes nothing.
            keep = slice(1 if n_outputs > 1 else 0, None)
            self._border = columns @ (vectors[:, keep] / np.sqrt(values[keep]))

    def _whiten(self, values: Array) -> Array:
        """Return T Lᵀ values, for values of shape (curved rows, K, columns)."""
        flat = times(transposed(self._L), values).reshape(-1, values.shape[2])
        return self._factor @ flat

    def solve(self, V: Array) -> Array:
        dual = self._factor.T @ self._whiten(apply(self._scaled, V))
        dual = times(self._L, dual.reshape(-1, *V.shape[1:]))
        U = V / self._penalty[:, :, None]
        U -= apply(self._scaled.T, dual)
        border = self._border.reshape(self.ridge.size, -1)
        U += (border @ (border.T @ V.reshape(self.ridge.size, -1))).reshape(V.shape)
        return U

    def _leverage(self) -> Leverage:
        n, n_outputs, _ = self.root.shape
        identity = np.eye(n_outputs)
        # The diagonal blocks of G⁻¹ are the remainders, free of cancellation.
        columns = self._factor.T.reshape(
            len(self._curved), n_outputs, len(self._factor)
        )
        remainder = np.tile(identity, (n, 1, 1))
        remainder[self._curved] = columns @ transposed(columns)

        response = np.empty(self.root.shape)
        direct = np.arange(n)
        if n_outputs == 1:
            known = remainder[:, 0, 0] < 1 - 1e-7
            response[known] = (1 - remainder[known]) / np.square(self.root[known])
            direct = direct[~known]
        for block in row_blocks(len(direct), n_outputs * len(self._factor)):
            X = self.design[direct[block]]
            own = paired_inner(X, divide_columns(X, self._penalty[:, 0]))
            cross = inner(self._scaled, X)[:, None, :, None] * identity[:, None]
            white = self._whiten(
                cross.reshape(len(cross), n_outputs, len(own) * n_outputs)
            )
            white = white.T.reshape(len(own), n_outputs, len(white))
            response[direct[block]] = own[
                :, None, None
            ] * identity - white @ transposed(white)

        border = apply(self.design, self._border)
        weighted = times(transposed(self.root), border)
        return Leverage(
            response + border @ transposed(border),
            remainder - weighted @ transposed(weighted),
        )


class Blockwise(_ByLeverage):
    """For a softmax with many classes: one block for each class, minus rank n.

    A row's curvature is s (diag p - p pᵀ). So H = B - U Uᵀ, where B has the blocks
    Xᵀ diag(s p_k) X + ridge, and Woodbury's identity needs only C = I - Uᵀ B⁻¹ U.
    """

    def __init__(self, objective: Objective, ridge: Array, verbose: int) -> None:
        super().__init__(objective, ridge, verbose)
        assert objective.proba is not None
        self._X, roots = dense(self.design), np.sqrt(objective.weights)
        self._shares = (roots[:, None] * objective.proba).T
        self._blocks = np.array(
            [
                inverse_factor(_weighted_gram(self._X, roots * shares) + np.diag(own))
                for shares, own in zip(self._shares, ridge.T, strict=True)
            ]
        )
        core = np.eye(len(roots))
        for shares, block in zip(self._shares, self._blocks, strict=True):
            white = (shares[:, None] * self._X) @ block.T
            core -= white @ white.T
        if objective.free_intercept:  # shifting all the intercepts changes nothing
            core += np.outer(roots, roots) / (roots @ roots)
        self._factor = inverse_factor(core)

    def _by_blocks(self, V: Array) -> Array:
        """Return B⁻¹ V, with the classes on the first axis."""
        return transposed(self._blocks) @ (self._blocks @ V)

    def solve(self, V: Array) -> Array:
        U = self._by_blocks(V.swapaxes(0, 1))
        pairs = zip(self._shares, U, strict=True)
        dual = sum(shares[:, None] * (self._X @ own) for shares, own in pairs)
        dual = self._factor.T @ (self._factor @ dual)
        back = [self._X.T @ (shares[:, None] * dual) for shares in self._shares]
        return (U + self._by_blocks(np.array(back))).swapaxes(0, 1)

    def _leverage(self) -> Leverage:
        (n_outputs, n), response = self._shares.shape, np.empty(self.root.shape)
        for rows in runs(n, 2**24 // self._shares.size):
            solved = self._by_blocks(self._X[rows].T)
            white = np.empty((rows.stop - rows.start, n_outputs, n))
            for k, (shares, own) in enumerate(zip(self._shares, solved, strict=True)):
                white[:, k] = (own.T @ self._X.T * shares) @ self._factor.T
            own = np.einsum("rd,kdr->rk", self._X[rows], solved)
            response[rows] = white @ transposed(white) + own[:, None] * np.eye(
                n_outputs
            )
        return self._with_remainder(response)
