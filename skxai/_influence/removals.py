r"""How a convex objective's optimum moves without each row.

Without row i, the gradient at the fitted parameters is -g_i, where g_i = x_i ⊗ r_i
and r_i is the gradient of the row's loss by its outputs. One Newton step from there,
with the row's curvature also gone, moves the parameters by H⁻¹(x_i ⊗ r̃_i), where

    r̃_i = r_i + L_i (I - L_iᵀ M_i L_i)⁻¹ L_iᵀ M_i r_i,      M_i = x_iᵀ H⁻¹ x_i.

For one output that is r_i / (1 - h_i). It is exact for a quadratic objective. The
classic formula uses r_i. Where the loss is a mean, a share of the penalty leaves
with the row, and its gradient is added to g_i.
"""

import numpy as np
from scipy import sparse

from .._kernels import inner, paired_inner
from .._models.losses import Hinge
from .._models.objective import Objective
from .._utils.blocks import runs
from .._utils.rows import dense
from .._utils.typing import Array, Matmul, Matrix
from .hessian import PRECISION, InverseHessian, apply
from .hinge import HingeRefits

_SMALL_REMAINDER = 0.1
# Below this, dividing by 1 - h_i would magnify the errors in both it and r_i.
_LEAST_REMAINDER = 1e-4


def _gradients(features: Matrix, directions: Array) -> Array:
    """Return x ⊗ direction for each row of `features`, as a column."""
    columns = features.T.tocsr() if sparse.issparse(features) else features.T
    return dense(columns)[:, None, :] * directions.T


class Removals:
    """The step that one objective's parameters take when each row is removed."""

    def __init__(
        self,
        objective: Objective,
        inverse: InverseHessian,
        hinge: HingeRefits | None,
        *,
        correct: bool,
    ) -> None:
        self.objective, self.inverse, self.hinge = objective, inverse, hinge
        self._correct = correct
        r, gradient = objective.residuals, objective.gradient()[:, :, None]
        self.shares = objective.penalty_shares if objective.pull.any() else None
        drift = np.zeros_like(r)
        if self.shares is not None:
            self.penalty_step = inverse.solve(objective.pull[:, :, None])
            drift = self.shares[:, None] * (
                objective.design @ self.penalty_step[..., 0]
            )

        classic, step, forces, self.remainder = inverse.removal(r, drift)
        is_sensitive = r.shape[1] == 1 and self.remainder.min() < _SMALL_REMAINDER
        solved = inverse.solve_to(gradient, 1e-6 if is_sensitive else 1e-2)
        #: The squared Newton step to the optimum, and the sum of the rows' own.
        self.distance = float(np.vdot(gradient, solved))
        self.noise = float(np.vdot(r, classic - drift))
        if hinge is not None:
            forces, step = r, classic + hinge.own_step[:, None]
        else:
            if is_sensitive:
                # Dividing by a small 1 - h_i would magnify what the solver left undone.
                rows = np.flatnonzero(self.remainder < _SMALL_REMAINDER)
                left = self.remainder[rows, None]
                undone = objective.design[rows] @ solved[..., 0] / left
                forces[rows] -= objective.curvatures()[rows] * undone
                step[rows] -= (1 - left) * undone
            alone = np.flatnonzero(self.remainder < _LEAST_REMAINDER)
            alone = alone[np.argsort(self.remainder[alone])[: inverse.max_solves]]
            for run in runs(len(alone), 2**22 // max(r.size, objective.coef.size)):
                forces[alone[run]], step[alone[run]] = self._line_search(alone[run])
        #: Each row's outputs after the step that removes it.
        self.left_out = objective.all_outputs + objective.spread(step)
        self.own_step, self.forces = (step, forces) if correct else (classic, r)

    def _line_search(self, rows: Array) -> tuple[Array, Array]:
        """Return the forces and own steps of rows that all but alone set a direction.

        The other rows and the penalty decide how far to go along it. Where they say
        nothing, as of a category with one row, solvers give the weights least norm.
        """
        objective, own = self.objective, (rows, slice(None), np.arange(len(rows)))
        r = objective.residuals
        pushes = r[rows] if r.shape[1] > 1 else np.ones((len(rows), 1))
        U = self.inverse.solve_to(_gradients(objective.design[rows], pushes), 1e-11)
        moves = apply(objective.design, U)
        own_moves = moves[own]
        moves[own] = 0
        ridge = np.nan_to_num(objective.ridge, posinf=0)[:, :, None]
        slope = np.tensordot(r, moves, 2) + np.tensordot(objective.pull, U, 2)
        curvature = (moves * objective.curve(moves)).sum(axis=(0, 1))
        curvature += (ridge * np.square(U)).sum(axis=(0, 1))
        weights = U * objective.is_weight[:, :, None]
        rounding = PRECISION**2 * (pushes * own_moves).sum(axis=1)
        is_free = curvature < rounding
        slope[is_free] = np.tensordot(objective.coef, weights, 2)[is_free]
        curvature[is_free] = np.square(weights).sum(axis=(0, 1))[is_free]
        lengths = -(slope / np.maximum(curvature, 1e-300))[:, None]
        return lengths * pushes, lengths * own_moves

    def sharpened(self) -> "Removals":
        """Return the removals to take scores from, if these are too rough for them."""
        if (inverse := self.inverse.sharper) is None:
            return self
        return Removals(self.objective, inverse, self.hinge, correct=self._correct)

    @property
    def is_smoothed(self) -> bool:
        """Whether the loss has a kink, which only its smoothed curvature stands for."""
        return isinstance(self.objective.loss, Hinge) and self.hinge is None

    def responses(self, features: Matrix, directions: Array) -> Array:
        """Return H⁻¹ times the gradient of ``directions . outputs``, for each query."""
        return self.inverse.solve(_gradients(features, directions))

    def parameter_steps(self, rows: Array) -> Array:
        """Return how far removing each of `rows` moves the parameters."""
        steps = self.responses(self.objective.design[rows], self.forces[rows])
        if (hinge := self.hinge) is not None:
            pushes = hinge.design.T @ hinge.forces[:, rows]
            steps += self.inverse.solve(pushes[:, None])
        if self.shares is not None:
            steps += self.penalty_step * self.shares[rows]
        return steps

    def paired_steps(self, features: Matrix, rows: Array) -> Array:
        """Return how far each query's outputs move without its own one of `rows`."""
        result = np.zeros((len(rows), self.own_step.shape[1]))
        found, rows = self.objective.locate(rows)
        features = features[found]
        steps, own = self.own_step[rows], self.objective.design[rows]
        # Only a query that is not the row itself, up to rounding, needs a solve.
        gaps = features - own
        others = np.flatnonzero(
            paired_inner(gaps, gaps) > 1e-12 * paired_inner(own, own)
        )
        for run in runs(len(others), self.inverse.max_columns):
            moves = self.parameter_steps(rows[others[run]])
            steps[others[run]] = np.einsum(
                "qd,dkq->qk", dense(features[others[run]]), moves
            )
        result[found] = steps
        return result

    def steps(self, responses: Array, rows: slice, matmul: Matmul = np.matmul) -> Array:
        """Return how far removing each of `rows` moves those quantities."""
        if (subset := self.objective.subset) is None:
            return self._steps(responses, rows, matmul)
        start, stop, _ = rows.indices(len(subset.outputs))
        own = slice(*subset.rows.searchsorted([start, stop]))
        steps = np.zeros((responses.shape[2], stop - start))
        steps[:, subset.rows[own] - start] = self._steps(responses, own, matmul)
        return steps

    def _steps(self, responses: Array, rows: slice, matmul: Matmul) -> Array:
        width, n_outputs, m = responses.shape
        flat = responses.reshape(width, -1).T
        products = inner(flat, self.objective.design[rows], matmul)
        if n_outputs == 1:
            products *= self.forces[rows, 0]
        else:
            products = np.einsum(
                "kqi,ki->qi",
                products.reshape(n_outputs, m, -1),
                self.forces[rows].T.copy(),
            )
        if (hinge := self.hinge) is not None:
            products += inner(responses[:, 0].T, hinge.design) @ hinge.forces[:, rows]
        if self.shares is not None:
            pulls = np.tensordot(self.objective.pull, responses, 2)
            products += np.outer(pulls, self.shares[rows])
        return products
