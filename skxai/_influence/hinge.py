"""Refitting a hinge loss without each row, which no Newton step does well.

Its rows change sides as the fit moves, but only those near the margin. ADMM (Boyd et
al. 2011) finds their new slopes, for all removals at once. Each iteration solves with
the same H, in which those rows have some curvature, so the move without row i is

    H⁻¹ (x_i r_i + Σ_j c_ji x_j),      j near the margin.
"""

from collections.abc import Callable
from copy import copy
from functools import reduce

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
_BLOCK_CELLS = 2**15
# Trial removals show which rows beyond the band also cross the margin, by more than
# this share of the largest move. They join it, and the removals that push them over
# are refitted again.
_TRIALS, _ROUNDS, _OVERSHOOT = 128, 2, 0.005
# Where it takes fewer operations than this, every removal is a trial.
_CHEAP = 2**28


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
        self._near = np.flatnonzero(objective.root)

        self.inverse = invert(objective)
        # ADMM is fastest where the near rows' leverages are about a half.
        sample = self._near[spaced(len(self._near), _TRIALS)]
        scaled = dense(objective.design[sample]).T * objective.root[sample, 0, 0]
        solved = self.inverse.solve(scaled[:, None])[:, 0]
        if (leverage := np.vdot(scaled, solved) / len(sample)) > _MAX_LEVERAGE:
            objective.root *= np.sqrt(max(1 / leverage - 1, 1e-4))
            self.inverse = invert(objective)
        self._rho = np.square(objective.root[self._near, 0, 0])
        #: x_iᵀ H⁻¹ x_j for all rows i and the near rows j.
        self._reach = self.inverse.cross(self._near)

        active = np.flatnonzero(self._r)
        forces, rows = self._forces(active), np.arange(len(active))
        for _ in range(_ROUNDS):
            missed, limits = self._missed(active[rows], forces[rows])
            if not len(missed):
                break
            reach = self.inverse.cross(missed)
            moves = self._r[active, None] * reach[active] + forces @ reach[self._near]
            overshoot = self._overshoot(active, missed, moves)
            rows = np.flatnonzero(overshoot.max(axis=1) > limits.min())
            self._near = np.append(self._near, missed)
            self._rho = np.append(self._rho, np.full(len(missed), np.median(self._rho)))
            self._reach = np.hstack([self._reach, reach])
            forces = np.pad(forces, [(0, 0), (0, len(missed))])
            forces[rows] = self._forces(active[rows])

        self.design = objective.design[self._near]
        #: c, as (rows near the margin, all rows).
        self.forces = np.zeros(self._reach.shape[::-1], np.float32, order="F")
        self.forces[:, active] = forces.T
        #: Its part of the move of each row's own output.
        self.own_step = np.einsum("ji,ij->i", self.forces, self._reach)
        del self._reach

    @staticmethod
    def can_refit(objective: Objective) -> bool:
        """Tell whether the loss is a hinge, with few enough rows near its margin."""
        if not (isinstance(objective.loss, Hinge) and objective.residuals.any()):
            return False
        n_near = int(np.count_nonzero(_band_root(objective)))
        return n_near * len(objective.weights) <= _MAX_CELLS

    def _forces(self, rows: Array) -> Array:
        """Return c for these removals, one in each row."""
        # Rows that joined the band have no curvature in H. ADMM needs them to, so
        # Woodbury's identity adds it, and c then takes it away again.
        joined = slice(np.count_nonzero(self._objective.root), None)
        X, coupling = self._objective.design, self._reach[self._near]
        core = np.diag(1 / self._rho[joined]) + coupling[joined, joined]
        update = np.linalg.solve(core, coupling[joined])

        def scaled(reach: Array) -> Array:
            return (reach - reach[:, joined] @ update) * self._rho

        factors = [coupling := scaled(coupling)]
        if 3 * X.shape[1] < len(self._near):  # which bounds its rank
            basis = np.linalg.qr(dense(X[self._near]))[0]
            factors = [basis, basis.T @ coupling]
        coupling, *factors = (a.astype(np.float32) for a in (coupling, *factors))

        cells = np.count_nonzero(self._r) * len(self._near)
        limit = int(np.clip(_CELL_UPDATES // cells, *_ITERATIONS))
        forces = np.empty((len(rows), len(self._near)), np.float32)
        size = max(128, _BLOCK_CELLS // len(self._near))
        for run in self.inverse.progress(runs(len(rows), size), "refits"):
            push = scaled(self._reach[rows[run]]) * self._r[rows[run], None]
            found = self._admm(rows[run], push, coupling, factors, limit)
            found[:, joined] -= push[:, joined] + found @ coupling[:, joined]
            forces[run] = found
        return forces

    def _admm(
        self,
        rows: Array,
        push: Array,
        coupling: Array,
        factors: list[Array],
        limit: int,
    ) -> Array:
        # The near rows' slopes and outputs, as changes and both in units of slope.
        stays = rows[:, None] != self._near
        push, low, high, gap = (
            values.astype(np.float32)
            for values in (
                push,
                self._room[0, self._near] * stays,
                self._room[1, self._near] * stays,
                self._gap[self._near] * self._rho,
            )
        )
        far_gap, far_low, far_high = self._far_kink().astype(np.float32)
        far_low, far_high = far_low * stays, far_high * stays
        own = np.nonzero(~stays)
        gain = 1 / np.maximum(1 - coupling[own[1], own[1]], 1e-5)
        slopes, moves, total = np.zeros((3, *push.shape), np.float32)
        for _ in range(limit):
            step = reduce(np.matmul, factors, moves - slopes)
            step += push
            step -= moves
            # The removed row pulls on nothing, so its own move can be solved for.
            jump = (step[own] * gain)[:, None]
            step[own[0]] += jump * coupling[own[1]]
            step[own] = 0
            total[own] += jump[:, 0]
            total += _OVER_RELAXATION * step
            np.add(total, gap, out=slopes)  # `clip` takes twice as long as these
            np.minimum(np.maximum(slopes, low, out=slopes), high, out=slopes)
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

    def _overshoot(self, rows: Array, others: Array, moves: Array) -> Array:
        """Return how far the removals of `rows` move `others` past their kinks."""
        gap = self._gap[others]
        return -np.sign(gap) * (gap + moves) * (rows[:, None] != others)

    def _missed(self, rows: Array, forces: Array) -> tuple[Array, Array]:
        """Return the rows outside the band that these removals push over the kink.

        Also return the overshoot that counts, for each removal that was tried.
        """
        X, is_outside = self._objective.design, self._objective.weights > 0
        is_outside[self._near] = False
        if len(rows) * X.size > _CHEAP:
            sizes = paired_inner(forces, forces)
            trials = np.union1d(
                np.argsort(-sizes)[:_TRIALS], spaced(len(rows), _TRIALS)
            )
            rows, forces = rows[trials], forces[trials]
        outside, near = np.flatnonzero(is_outside), X[self._near]
        worst, limits = np.zeros(X.shape[0]), np.empty(len(rows))
        for run in runs(len(rows), max(16, 2**19 // X.shape[0])):
            own = dense(X[rows[run]]).T * self._r[rows[run]]
            steps = self.inverse.solve((own + near.T @ forces[run].T)[:, None])
            moves = X @ steps[:, 0]
            limits[run] = _OVERSHOOT * np.abs(moves).max(axis=0) + 1e-300
            # Most rows lie too far from the kink for any of these moves.
            close = outside[np.abs(self._gap[outside]) < limits[run].max() / _OVERSHOOT]
            shares = (
                self._overshoot(rows[run], close, moves[close].T) / limits[run, None]
            )
            worst[close] = np.maximum(worst[close], shares.max(axis=0))
        n_missed = min((worst > 1).sum(), len(self._near))
        return np.argsort(-worst)[:n_missed], limits
