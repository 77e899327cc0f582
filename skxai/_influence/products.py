"""Solving with a convex objective's Hessian, which is never formed."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from .._models.objective import Objective
from .._utils.blocks import join_blocks, runs
from .._utils.typing import Array, Matrix
from .hessian import apply
from .iterative import Product, SolverOptions, solve_iteratively
from .preconditioner import Preconditioner

# The outputs times columns of a product. A sparse one waits on memory, so its vectors
# should stay in the cache.
_SPARSE_WIDTH, _DENSE_WIDTH, _BLOCK_CELLS = 64, 512, 2**23
# A penalty below this share of the diagonal is lost among a solver's errors.
_NO_PENALTY = 1e-10
_MAX_NULLITY = 1024


@dataclass(frozen=True)
class Operator:
    """H and its preconditioner in one precision, on (features, outputs, columns).

    A softmax ignores a shift of all classes' weights. Where the penalty treats them
    alike, such shifts are solved apart, and this works on the rest: it `is_centred`.
    """

    objective: Objective
    ridge: Array
    gauge: Array
    preconditioner: Preconditioner
    is_centred: bool

    def in_single_precision(self) -> "Operator":
        """Return a copy that keeps to float32."""
        return Operator(
            self.objective.in_single_precision(),
            self.ridge.astype(np.float32),
            self.gauge.astype(np.float32),
            self.preconditioner.in_single_precision(),
            self.is_centred,
        )

    @cached_property
    def _scaled(self) -> Matrix:
        """L X for one output, without the rows that add nothing to H."""
        roots = self.objective.root[:, 0, 0]
        return sparse.diags_array(roots).tocsr()[roots != 0] @ self.objective.design

    def times(self, V: Array) -> Array:
        """Return H V."""
        design = self.objective.design
        if V.shape[1] == 1 and sparse.issparse(design):
            product = apply(self._scaled.T, apply(self._scaled, V))
        else:
            product = apply(design.T, self.objective.curve(apply(design, V)))
        product += self.ridge[:, :, None] * V
        if not self.is_centred and self.gauge.any():
            product += self.gauge[:, None, None] * V.sum(axis=1, keepdims=True)
        return product

    def centred(self, V: Array) -> Array:
        """Return V without the shifts that are solved apart."""
        return V - _class_means(V) if self.is_centred else V

    def precondition(self, V: Array) -> Array:
        """Approximate H⁻¹ V."""
        return self.centred(self.preconditioner(self.centred(V)))

    def solve(self, V: Array, options: SolverOptions) -> Array:
        """Return H⁻¹ V, but for those shifts."""

        def flat(function: Product) -> Product:
            return lambda U: function(U.reshape(*V.shape[:2], -1)).reshape(U.shape)

        columns = self.centred(V).reshape(self.ridge.size, -1)
        return solve_iteratively(
            flat(self.times), flat(self.precondition), columns, options
        ).reshape(V.shape)


def _class_means(V: Array) -> Array:
    # `mean` is several times slower along a short axis.
    return np.einsum("dkm->dm", V)[:, None] / V.shape[1]


def _norms(V: Array, U: Array) -> Array:
    return np.sqrt(np.abs(np.einsum("dkm,dkm->m", V, U)))


class ProductSolver:
    """Solves in single precision where that meets the tolerance, at half the cost."""

    def __init__(
        self,
        objective: Objective,
        ridge: Array,
        gauge: Array,
        diagonal: Array,
        options: SolverOptions,
    ) -> None:
        self._options, (n, n_outputs) = options, objective.outputs.shape
        is_free = ridge <= _NO_PENALTY * np.where(diagonal > 0, diagonal, 1e-1)
        is_centred = n_outputs > 1 and bool(np.isfinite(objective.ridge).all())
        if is_centred:  # any jitter too must treat the classes alike
            ridge = np.repeat(ridge.max(axis=1, keepdims=True), n_outputs, axis=1)
        diagonal = np.where(is_free & (diagonal == 0), 1, diagonal) + ridge
        diagonal += gauge[:, None] * (not is_centred)
        preconditioner = Preconditioner(objective, diagonal, options.verbose)
        self.double = Operator(objective, ridge, gauge, preconditioner, is_centred)
        self._single, self._single_error = self.double, np.inf

        width = _SPARSE_WIDTH if sparse.issparse(objective.design) else _DENSE_WIDTH
        most = min(width, _BLOCK_CELLS // max(n, len(ridge))) // n_outputs
        #: The columns to solve at once. NumPy is slow on a last axis of two or three.
        self.n_columns = most if most >= 8 else 1 if n_outputs > 1 else 4
        self._null: Array = np.empty((ridge.size, 0))
        if is_free[objective.is_weight].any():
            self._find_null_space(is_free, diagonal)

    def operator(self, tol: float) -> Operator:
        """Return the cheapest operator that can reach this relative residual."""
        return self._single if self._single_error <= tol else self.double

    def try_single_precision(self, V: Array, options: SolverOptions) -> None:
        """Measure the residual that rounding leaves in the solution for V."""
        U = self.solve(V, options)
        if self._null.size:
            return
        with np.errstate(all="ignore"):  # an overflow only rules it out
            single = self.double.in_single_precision()
            error = single.times(U.astype(np.float32)) - self.double.times(U)
            sizes = [_norms(a, self.double.precondition(a)) for a in (error, V)]
            self._single_error = float((sizes[0] / sizes[1]).max())
        if self._single_error < 1e-3:
            self._single = single
        else:
            self._single_error = np.inf

    def solve(self, V: Array, options: SolverOptions) -> Array:
        """Return H⁻¹ V, where collinear weights take their least norm."""
        flat = (len(self._null), -1)
        if self._null.size:
            V = V - (self._shares @ (self._null.T @ V.reshape(flat))).reshape(V.shape)
        solved = (
            self._solve(V[..., run], options).reshape(flat)
            for run in runs(V.shape[2], self.n_columns)
        )
        U = join_blocks(solved, V.shape[2], axis=1)
        if self._null.size:
            U -= self._null @ (self._shares.T @ U)
        return U.reshape(V.shape)

    def _solve(self, V: Array, options: SolverOptions) -> Array:
        operator = self.operator(options.tol)
        scale = _norms(V, V) + 1e-300
        unit = np.empty(V.shape, operator.ridge.dtype)
        U = operator.solve(np.divide(V, scale, out=unit), options) * scale
        if operator.is_centred:
            curvature = self.double.ridge[:, 0] + V.shape[1] * self.double.gauge
            U += _class_means(V) / curvature[:, None, None]
        return U

    def _find_null_space(self, is_free: Array, diagonal: Array) -> None:
        """Find the null vectors of H, as what H⁻¹ H leaves out of random ones."""
        unpenalised = replace(self.double, ridge=self.double.ridge * ~is_free)
        options = self._options.as_cg(1e-7)
        rng, scale = np.random.default_rng(0), np.sqrt(diagonal).reshape(-1, 1)
        found, size = self._null, 4
        while found.shape[1] <= _MAX_NULLITY:
            Z = (rng.normal(size=(len(scale), size)) / scale).reshape(
                *is_free.shape, -1
            )
            Z = unpenalised.centred(Z)
            for _ in range(2):  # the second removes the errors of the first
                for run in runs(size, self.n_columns):
                    image = unpenalised.times(Z[..., run])
                    Z[..., run] -= unpenalised.solve(image, options)
            found = np.hstack([found, Z.reshape(len(scale), size) * scale])
            vectors, values, _ = np.linalg.svd(found, full_matrices=False)
            if (rank := (values > 1e-4).sum()) < (size := found.shape[1]) - 1:
                self._null = np.linalg.qr(vectors[:, :rank] / scale)[0]
                is_weight = unpenalised.objective.is_weight.reshape(-1, 1)
                self._shares = np.linalg.pinv(self._null * is_weight).T
                return
        raise ValueError(
            f"The rows leave more than {_MAX_NULLITY} weights undecided, and the model "
            "has no penalty to decide them. Use a penalised model, or set damping to "
            "a small positive number, such as 1e-4."
        )
