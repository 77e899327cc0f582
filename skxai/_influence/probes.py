"""An inverse Hessian from products alone, with leverages from random probes.

Refitting to random signs (Kline, Saggio and Sølvsten 2020) moves a row's outputs with
the covariance M_i, and leaves residuals with the covariance 1 - h_i. Under a softmax
both are matrices, which a few probes cannot estimate well enough to invert. So they
are read along the row's own residual r_i alone, which is where its removal pushes.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from .._models.objective import Objective
from .._utils.blocks import join_blocks, runs
from .._utils.typing import Array
from .hessian import JITTER, InverseHessian, Removal, apply
from .iterative import SolverOptions, solve_iteratively

# Probes are added until the rows of high leverage have about this relative error.
_ERROR, _MIN_PROBES, _MAX_PROBES = 0.06, 64, 512
_PROBE_TOL = 1e-3
_SPARSE_COLUMNS, _BLOCK_CELLS = 16, 2**22


class Iterative(InverseHessian):
    """Products with H, which is never formed."""

    max_solves = _MAX_PROBES

    def __init__(
        self,
        objective: Objective,
        ridge: Array,
        gauge: Array,
        diagonal: Array,
        options: SolverOptions,
        seed: int,
    ) -> None:
        super().__init__(objective, ridge)
        self._gauge, self._options, self._seed = gauge, options, seed
        self.precision = 30 * options.tol
        self._diagonal = diagonal + ridge + gauge[:, None]
        # A sparse product waits on memory, so its vectors should stay in the cache.
        most = _SPARSE_COLUMNS if sparse.issparse(self.design) else _MAX_PROBES
        cells = max(ridge.size, objective.outputs.size)
        self._n_columns = int(np.clip(_BLOCK_CELLS // cells, 4, most))

    def _product(self, flat: Array) -> Array:
        V = flat.reshape(*self.ridge.shape, -1)
        product = apply(self.design.T, self.objective.curve(apply(self.design, V)))
        product += self.ridge[:, :, None] * V
        if self._gauge.any():
            product += self._gauge[:, None, None] * V.sum(axis=1, keepdims=True)
        return product.reshape(flat.shape)

    def solve(self, V: Array, options: SolverOptions | None = None) -> Array:
        flat, diagonal = V.reshape(self.ridge.size, -1), self._diagonal.ravel()
        solved = (
            solve_iteratively(
                self._product, diagonal, flat[:, run].copy(), options or self._options
            )
            for run in runs(flat.shape[1], self._n_columns)
        )
        return join_blocks(solved, flat.shape[1], axis=1).reshape(V.shape)

    def _probe(self, direction: Array, rng: np.random.Generator) -> list[Array]:
        """Refit to a lot of probes, and return sums of squares along `direction`.

        A row's curvature times it is parallel to the row's residual.
        """
        objective, size = self.objective, min(self._n_columns, _MIN_PROBES)
        signs, prior = (
            rng.choice([-1.0, 1.0], (*shape, size))
            for shape in (objective.outputs.shape, self.ridge.shape)
        )
        noise = objective.root_times(signs)
        V = apply(self.design.T, noise) + np.sqrt(self.ridge)[:, :, None] * prior
        options = replace(self._options, tol=max(self._options.tol, _PROBE_TOL))
        fitted = apply(self.design, self.solve(V, options))
        left, curved = (
            direction[:, None] @ a for a in (noise, objective.curve(fitted))
        )
        left -= curved
        along = (
            fitted if objective.proba is None else objective.residuals[:, None] @ fitted
        )
        pairs = (fitted, along), (curved, curved), (left, left)
        return [np.full(1, size), *((a * b).sum(axis=2) for a, b in pairs)]

    def removal(self, residuals: Array, drift: Array) -> Removal:
        objective, rng = self.objective, np.random.default_rng(self._seed)
        is_softmax = objective.proba is not None
        direction = objective.labels if is_softmax else np.ones_like(residuals)
        sums, needed = self._probe(direction, rng), _MIN_PROBES
        while True:
            n_probes, response, fitted, left = sums
            remainder = np.maximum((left + 1e-300) / (left + fitted + 1e-300), JITTER)
            if n_probes >= _MIN_PROBES:
                leverage = np.quantile(1 - remainder, 0.99)
                needed = min(_MAX_PROBES, int(2 * (leverage / _ERROR) ** 2))
            if n_probes >= needed:
                break
            sums = list(map(np.add, sums, self._probe(direction, rng)))
        classic = response / n_probes * (1 if is_softmax else residuals) + drift
        step = classic / remainder
        forces = residuals + objective.curve(step[:, :, None])[..., 0]
        return Removal(classic, step, forces, remainder[:, 0])
