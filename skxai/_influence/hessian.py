r"""Inverses of the Hessian of a convex objective.

With features x_i, and L_i L_iᵀ the Hessian of row i's loss by its K outputs,

    H = sum_i (x_i x_iᵀ ⊗ L_i L_iᵀ) + diag(ridge).

Parameter vectors have shape (features, K, columns).
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._kernels import inner, paired_inner
from .._models.objective import Objective
from .._utils.blocks import join_blocks, runs
from .._utils.typing import Array, Matrix
from .cholesky import check_exact_size, inverse_factor
from .iterative import SolverOptions, solve_iteratively

# The largest matrix that ``solver="auto"`` factorises.
_AUTO_EXACT_SIZE = 10_000
_BLOCK_CELLS = 2**19
_N_PROBES = 64
_SPARSE_COLUMNS = 16
# Added, relative to the diagonal, where nothing else keeps H from being singular.
_JITTER = 1e-12


class Leverage(NamedTuple):
    """How much each row's outputs follow its own loss. Both are (rows, K, K)."""

    #: M_i = x_iᵀ H⁻¹ x_i
    response: Array
    #: I - L_iᵀ M_i L_i, which is 1 - h_i for one output.
    remainder: Array


class InverseHessian(ABC):
    """The inverse of H for a design matrix, roots L and a penalty."""

    def __init__(self, design: Matrix, root: Array, ridge: Array) -> None:
        self.design, self.root, self.ridge = design, root, ridge

    @abstractmethod
    def solve(self, V: Array) -> Array:
        """Return H⁻¹ V."""

    @abstractmethod
    def leverage(self) -> Leverage:
        """Return every training row's leverage."""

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


def _blocks(n: int, width: int) -> list[slice]:
    return runs(n, max(256, _BLOCK_CELLS // max(width, 1)))


def _weighted_gram(X: Matrix, weights: Array) -> Array:
    """Return Xᵀ diag(weights) X, for weights of one sign."""
    sign, roots = np.sign(weights.sum()), np.sqrt(np.abs(weights))[:, None]
    if sparse.issparse(X):
        scaled = X.multiply(roots).T.tocsr()
        return sign * inner(scaled, scaled)
    gram = np.zeros((X.shape[1], X.shape[1]))
    for rows in _blocks(len(X), min(X.shape[1], 256)):
        scaled = X[rows] * roots[rows]
        gram += scaled.T @ scaled
    return sign * gram


class Primal(InverseHessian):
    """A Cholesky factor of H itself, for fewer features than rows."""

    def __init__(self, design: Matrix, root: Array, ridge: Array, gauge: Array) -> None:
        super().__init__(design, root, ridge)
        width, n_outputs = ridge.shape
        curvature = times(root, transposed(root))
        hessian: Array = np.zeros((n_outputs, width, n_outputs, width))
        for a, b in zip(*np.triu_indices(n_outputs), strict=True):
            hessian[a, :, b] = _weighted_gram(design, curvature[:, a, b])
            hessian[a, range(width), b, range(width)] += gauge
        hessian = hessian.reshape(ridge.size, ridge.size)
        hessian.flat[:: ridge.size + 1] += ridge.T.ravel()
        self._factor = inverse_factor(hessian)

    def solve(self, V: Array) -> Array:
        width, n_outputs, m = V.shape
        flat = V.swapaxes(0, 1).reshape(-1, m)
        flat = self._factor.T @ (self._factor @ flat)
        return flat.reshape(n_outputs, width, m).swapaxes(0, 1)

    def leverage(self) -> Leverage:
        width, n_outputs = self.ridge.shape
        response = np.empty(self.root.shape)
        outputs = runs(self.ridge.size, width)
        for a, b in zip(*np.triu_indices(n_outputs), strict=True):
            below = self._factor[outputs[b].start :]
            block = below[:, outputs[a]].T @ below[:, outputs[b]]
            for rows in _blocks(len(response), width):
                X = self.design[rows]
                response[rows, a, b] = response[rows, b, a] = paired_inner(X, X @ block)
        return self._with_remainder(response)


class Dual(InverseHessian):
    """A factor of G = I + Lᵀ X ridge⁻¹ Xᵀ L, for fewer rows than features.

    Woodbury's identity needs every weight to be penalised. So a free intercept is
    lent a penalty, which a second use of the identity takes away again.
    """

    def __init__(
        self, design: Matrix, root: Array, ridge: Array, free_intercept: bool
    ) -> None:
        super().__init__(design, root, ridge)
        n_outputs = ridge.shape[1]
        self._curved = np.flatnonzero(root.any(axis=(1, 2)))
        self._X, self._L = design[self._curved], root[self._curved]
        self._penalty = ridge[:, :1].copy()
        if free_intercept:
            self._penalty[-1] = np.square(root).sum() / n_outputs / 100
        self._scaled = _scale_columns(self._X, 1 / self._penalty.T)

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

    def leverage(self) -> Leverage:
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
        for block in _blocks(len(direct), n_outputs * len(self._factor)):
            X = self.design[direct[block]]
            own = paired_inner(X, _scale_columns(X, 1 / self._penalty.T))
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


def _scale_columns(X: Matrix, scale: Array) -> Matrix:
    return X.multiply(scale).tocsr() if sparse.issparse(X) else X * scale


class Iterative(InverseHessian):
    """Products with H, which is never formed."""

    def __init__(
        self,
        design: Matrix,
        root: Array,
        ridge: Array,
        gauge: Array,
        diagonal: Array,
        options: SolverOptions,
        seed: int,
    ) -> None:
        super().__init__(design, root, ridge)
        self._gauge, self._options, self._seed = gauge, options, seed
        self._diagonal = diagonal + ridge + gauge[:, None]
        self._curvature = times(root, transposed(root))

    def _product(self, flat: Array) -> Array:
        V = flat.reshape(*self.ridge.shape, -1)
        product = apply(self.design.T, times(self._curvature, apply(self.design, V)))
        product += self.ridge[:, :, None] * V
        if self._gauge.any():
            product += self._gauge[:, None, None] * V.sum(axis=1, keepdims=True)
        return product.reshape(flat.shape)

    def solve(self, V: Array) -> Array:
        flat, diagonal = V.reshape(self.ridge.size, -1), self._diagonal.ravel()
        # A sparse product waits on memory, so its vectors should stay in the cache.
        size = _SPARSE_COLUMNS if sparse.issparse(self.design) else flat.shape[1]
        solved = (
            solve_iteratively(
                self._product, diagonal, flat[:, run].copy(), self._options
            )
            for run in runs(flat.shape[1], size)
        )
        return join_blocks(solved, flat.shape[1], axis=1).reshape(V.shape)

    def leverage(self) -> Leverage:
        """Estimate it by refitting to random signs (Kline, Saggio and Sølvsten 2020).

        The fitted values' covariance is the response, and the residuals' is the
        remainder. Both estimates are positive, so the correction stays finite.
        """
        rng = np.random.default_rng(self._seed)
        noise, prior = (
            rng.choice([-1.0, 1.0], (*shape, _N_PROBES))
            for shape in (self.root.shape[:2], self.ridge.shape)
        )
        V = apply(self.design.T, times(self.root, noise))
        fitted = apply(
            self.design, self.solve(V + np.sqrt(self.ridge)[:, :, None] * prior)
        )
        left = noise - times(transposed(self.root), fitted)
        return Leverage(*(a @ transposed(a) / _N_PROBES for a in (fitted, left)))


def _diagonal(objective: Objective) -> tuple[Array, float]:
    """Return the loss's share of H's diagonal, and its mean over centred features."""
    X, curvature = objective.design, np.square(objective.root).sum(axis=2)
    if sparse.issparse(X):
        diagonal = X.power(2).T @ curvature
    else:
        diagonal = np.sum(
            [np.square(X[rows]).T @ curvature[rows] for rows in _blocks(*X.shape)],
            axis=0,
        )
    spread = diagonal
    if objective.free_intercept:
        spread = (
            diagonal - np.square(X.T @ curvature) / np.maximum(diagonal[-1], 1e-300)
        )[:-1]
    return diagonal, float(spread.mean()) if spread.size else 0.0


def invert(objective: Objective, options: SolverOptions, seed: int) -> InverseHessian:
    """Damp an objective's Hessian, and pick the cheapest way to invert it."""
    X, root, ridge = objective.design, objective.root, objective.ridge.copy()
    weights = ridge[: -1 if objective.free_intercept else None]  # a view
    is_softmax = ridge.shape[1] > 1
    damping = 0 if isinstance(options.damping, str) else options.damping
    is_plain = (
        not damping
        and not is_softmax
        and root.any()
        and (np.isfinite(weights) & (weights > 0)).all()
    )
    n_dual = int(root.any(axis=(1, 2)).sum()) * ridge.shape[1]
    diagonal, mean = (None, 0.0) if is_plain else _diagonal(objective)
    weights += damping * mean
    has_dual = root.any() and (np.isfinite(weights) & (weights > 0)).all()
    size = min(ridge.size, n_dual) if has_dual else ridge.size
    if options.solver == "exact":
        check_exact_size(size, 'solver="cg"')
    is_exact = options.solver == "exact" or (
        options.solver == "auto" and size <= _AUTO_EXACT_SIZE
    )
    if is_exact and size < ridge.size:
        return Dual(X, root, ridge, objective.free_intercept)
    gauge = np.zeros(len(ridge))
    if diagonal is not None:
        unit = np.where(diagonal > 0, diagonal, 1)
        # A softmax ignores a shift of all classes' weights, so H may be given any
        # curvature in that direction, and needs some where the penalty gives none.
        gauge = is_softmax * ~ridge.any(axis=1) * unit.mean(axis=1)
        ridge = np.where(
            np.isinf(ridge), unit / _JITTER, np.where(ridge > 0, ridge, unit * _JITTER)
        )
    if is_exact:
        return Primal(X, root, ridge, gauge)
    return Iterative(X, root, ridge, gauge, _diagonal(objective)[0], options, seed)
