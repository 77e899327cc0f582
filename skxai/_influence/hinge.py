"""Refitting a hinge loss without each row, which no Newton step does well.

Its rows change sides as the fit moves, but only those near the margin. ADMM (Boyd et
al. 2011) finds their new slopes, for all removals at once. Each iteration solves with
the same H, in which those rows have some curvature, so the move without row i is

    H⁻¹ (x_i r_i + Σ_j c_ji x_j),      j near the margin.
"""

from collections.abc import Callable
from copy import copy

import numpy as np

from .._kernels import paired_inner
from .._models.losses import Hinge
from .._models.objective import Objective
from .._utils.blocks import runs
from .._utils.rows import dense, spaced
from .._utils.typing import Array
from .hessian import InverseHessian

# The most entries of c. Beyond it the hinge is only smoothed.
_MAX_CELLS = 2**26
# Small problems get many iterations, as they cost next to nothing.
_ITERATIONS, _CELL_UPDATES = (30, 400), 2**27
_OVER_RELAXATION, _TOLERANCE = 1.7, 3e-3
_MAX_LEVERAGE = 0.75
_BLOCK_CELLS = 2**17
# Trial removals show which rows beyond the band also cross the margin, by more than
# this share of the largest move. They join it for the next round.
_TRIALS, _ROUNDS, _OVERSHOOT = 256, 3, 0.005


def _band_root(objective: Objective) -> Array:
    assert isinstance(objective.loss, Hinge)
    root = objective.loss.band_root(objective.outputs, objective.labels)
    return np.sqrt(objective.weights)[:, None, None] * root


class HingeRefits:
    """The refits of one objective. `invert` gives its H⁻¹ at its current curvature."""

    def __init__(
        self, objective: Objective, invert: Callable[[Objective], InverseHessian]
    ) -> None:
        loss, objective = objective.loss, copy(objective)
        assert isinstance(loss, Hinge)
        objective.root = _band_root(objective)
        self._objective, self._r = objective, objective.residuals[:, 0]
        gap, *slopes = loss.nearest_kink(objective.outputs, objective.labels)
        self._tube = 2 * (loss.epsilon or 0)
        #: How far each row's slope can fall and rise.
        self._room = np.array(slopes) * objective.weights - self._r
        self._gap = np.where((self._room[0] < 0) & (self._room[1] > 0), 0, gap)
        active = np.flatnonzero(self._r)
        trials = active
        if len(active) * len(gap) > _MAX_CELLS // 4:
            sizes = paired_inner(objective.design, objective.design) * self._r**2
            trials = np.union1d(
                np.argsort(-sizes)[:_TRIALS], active[spaced(len(active), _TRIALS)]
            )

        self._prepare(invert(objective))
        # ADMM is fastest where the near rows' leverages are about a half.
        if (leverage := self._coupling.diagonal().mean()) > _MAX_LEVERAGE:
            objective.root *= np.sqrt(max(1 / leverage - 1, 1e-4))
            self._prepare(invert(objective))
        for left in reversed(range(_ROUNDS)):
            forces = self._forces(trials)
            if not left or not len(missed := self._missed(trials, forces)):
                break
            objective.root[missed] = np.median(objective.root[self._near])
            self._prepare(invert(objective))
        #: c, as (rows near the margin, all rows).
        self.forces = np.zeros(self._reach.shape[::-1], order="F")
        self.forces[:, active] = (
            forces if trials is active else self._forces(active)
        ).T
        #: Its part of the move of each row's own output.
        self.own_step = np.einsum("ji,ij->i", self.forces, self._reach)
        del self._reach, self._coupling

    @staticmethod
    def can_refit(objective: Objective) -> bool:
        """Tell whether the loss is a hinge, with few enough rows near its margin."""
        if not (isinstance(objective.loss, Hinge) and objective.residuals.any()):
            return False
        n_near = int(np.count_nonzero(_band_root(objective)))
        return n_near * len(objective.weights) <= _MAX_CELLS

    def _prepare(self, inverse: InverseHessian) -> None:
        X, root = self._objective.design, self._objective.root
        self.inverse, self._near = inverse, np.flatnonzero(root)
        self.design, self._rho = X[self._near], np.square(root[self._near, 0, 0])
        self._reach = np.empty((X.shape[0], len(self._near)))
        for run in runs(len(self._near), 2**22 // X.shape[1]):
            columns = dense(self.design[run]).T[:, None]
            self._reach[:, run] = X @ inverse.solve(columns)[:, 0]
        self._coupling = (self._reach[self._near] * self._rho).astype(np.float32)

    def _forces(self, rows: Array) -> Array:
        """Return c for these removals, one in each row."""
        size = max(64, _BLOCK_CELLS // len(self._near))
        cells = np.count_nonzero(self._r) * len(self._near)
        limit = int(np.clip(_CELL_UPDATES // cells, *_ITERATIONS))
        return np.vstack(
            [self._admm(rows[run], limit) for run in runs(len(rows), size)]
        )

    def _admm(self, rows: Array, limit: int) -> Array:
        # The near rows' slopes and outputs, as changes and both in units of slope.
        stays = rows[:, None] != self._near
        push, low, high, gap = (
            values.astype(np.float32)
            for values in (
                self._reach[rows] * self._rho * self._r[rows, None],
                self._room[0, self._near] * stays,
                self._room[1, self._near] * stays,
                self._gap[self._near] * self._rho,
            )
        )
        far_gap, far_low, far_high = self._far_kink().astype(np.float32)
        far_low, far_high = far_low * stays, far_high * stays
        own = np.nonzero(~stays)
        gain = 1 / np.maximum(1 - self._coupling[own[1], own[1]], 1e-5)
        slopes, moves, total = np.zeros((3, *push.shape), np.float32)
        for _ in range(limit):
            step = (moves - slopes) @ self._coupling
            step += push
            step -= moves
            # The removed row pulls on nothing, so its own move can be solved for.
            jump = (step[own] * gain)[:, None]
            step[own[0]] += jump * self._coupling[own[1]]
            step[own] = 0
            total[own] += jump[:, 0]
            total += _OVER_RELAXATION * step
            np.clip(total + gap, low, high, out=slopes)
            if self._tube:  # a row may cross it, to the kink on its other side
                slopes += np.clip(total + far_gap, far_low, far_high)
            np.subtract(total, slopes, out=moves)
            if np.vdot(step, step) < _TOLERANCE**2 * np.vdot(moves, moves):
                break
        return moves - slopes

    def _far_kink(self) -> Array:
        """Return the near rows' gap to a tube's other kink, and its slopes."""
        r, (low, high) = self._r[self._near], self._room[:, self._near]
        side = np.sign(low + high + 2 * r)
        gap = r + self._rho * (self._gap[self._near] + side * self._tube)
        return np.array([gap, -(high + r), -(low + r)])

    def _missed(self, rows: Array, forces: Array) -> Array:
        """Return the rows outside the band that these removals push over the kink."""
        objective, X = self._objective, self._objective.design
        outside = np.flatnonzero(
            (objective.root[:, 0, 0] == 0) & (objective.weights > 0)
        )
        gap, worst = self._gap[outside], np.zeros(len(outside))
        for run in runs(len(rows), 2**22 // max(X.shape)):
            own = dense(X[rows[run]]).T * self._r[rows[run]]
            steps = self.inverse.solve((own + self.design.T @ forces[run].T)[:, None])
            moves = (X @ steps[:, 0]).T
            overshoot = -np.sign(gap) * (gap + moves[:, outside])
            overshoot *= rows[run, None] != outside
            shares = overshoot / (np.abs(moves).max(axis=1, keepdims=True) + 1e-300)
            worst = np.maximum(worst, shares.max(axis=0))
        n_missed = min((worst > _OVERSHOOT).sum(), len(self._near))
        return outside[np.argsort(-worst)[:n_missed]]
