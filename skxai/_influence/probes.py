"""An inverse Hessian from products alone, with leverages from random probes.

Refitting to random signs (Kline, Saggio and Sølvsten 2020) moves a row's outputs with
the covariance M_i, and leaves residuals with the covariance 1 - h_i. Under a softmax
both are matrices, which a few probes cannot estimate well enough to invert. So they
are read along the row's own residual r_i alone, which is where its removal pushes.

The preconditioner P gives a control variate. A probe V has the covariance H, so the
moves x_iᵀ H⁻¹ V and x_iᵀ P⁻¹ V have the covariance x_iᵀ P⁻¹ x_i, which is known. Only
the part of the first that the second does not predict is left to chance.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._kernels import paired_inner
from .._models.links import log_odds_gradient
from .._models.objective import Objective
from .._utils.blocks import runs
from .._utils.typing import Array
from .hessian import JITTER, InverseHessian, Removal, apply
from .iterative import SolverOptions
from .products import Operator, ProductSolver

MIN_PROBES = 16
_LEAST_ENTRY = 0.1
# Below this curvature, the squares of a row's noise underflow in single precision.
_FLAT = 1e-30
# The relative error to leave in the scores of all but a few rows, and the most
# probes to spend on that: for left-out outputs, and then for scores.
_ROUGH, _FINE = (0.06, 512), (0.02, 128)
# The same, for scores that could have been exact.
_FINEST = 0.004, 512
# Up to this leverage, reading a softmax along the residual alone errs by as little.
_MAX_SOFTMAX_LEVERAGE = 0.2


def _high(values: Array) -> float:
    """Return the largest value but for a few rows."""
    return float(np.quantile(values, max(0.99, 1 - 30 / len(values))))


class Postponed(NamedTuple):
    """An exact inverse that is made only once scores need it."""

    make: Callable[[], InverseHessian]
    #: The most iterations for a probe at which that saves time.
    max_iter: int
    #: Whether scores do without its leverages, if probes can make them fine enough.
    is_slow: bool
    #: Whether its factor still pays for itself, by solving for the queries.
    solves_faster: bool


class Iterative(InverseHessian):
    """Products with H, which is never formed."""

    max_solves = _ROUGH[1]

    def __init__(
        self,
        objective: Objective,
        ridge: Array,
        gauge: Array,
        diagonal: Array,
        options: SolverOptions,
        seed: int,
        exact: Postponed | None = None,
    ) -> None:
        super().__init__(objective, ridge, options.verbose)
        self._options, self._seed, self._exact = options, seed, exact
        self._solver = ProductSolver(objective, ridge, gauge, diagonal, options)
        self._direct: InverseHessian | None = None
        self.max_columns = max(self._solver.n_columns, 16)

        # The errors of a probe's solve must stay below the least 1 - h_i, and small
        # beside the share of it that the rows decide, and not the penalty.
        curvatures = objective.curvatures()
        reach = (paired_inner(self.design, self.design)[:, None] * curvatures).max()
        weakest = ridge[objective.is_weight].min(initial=np.inf)
        share = np.mean(diagonal / (diagonal + ridge))
        tol = max(0.05 * np.sqrt(share / (1 + reach / weakest)), 1e-4, options.tol)
        self._probe_options = options.as_cg(tol)
        trial = self._draw(self._solver.double, np.random.default_rng(seed), 1)[1]
        limit = exact.max_iter if exact else options.max_iter
        self._solver.try_single_precision(
            trial, replace(self._probe_options, max_iter=limit)
        )

        #: Each residual's direction, and the row's curvature in its label's output.
        self._direction, self._curvature = np.ones_like(curvatures), curvatures[:, 0]
        if objective.proba is not None:
            targets = objective.labels.argmax(axis=1)
            self._direction = log_odds_gradient(objective.outputs, targets)
            self._curvature = curvatures[np.arange(len(targets)), targets]
        #: The control follows only its large entries, each of which has a cost.
        self._control = self._direction * (np.abs(self._direction) > _LEAST_ENTRY)
        self._n_probes, self._sums = 0, [np.zeros(())] * 4

    def solve(self, V: Array) -> Array:
        if self._direct is not None:
            return self._direct.solve(V)
        return self._solver.solve(V, self._options)

    def solve_to(self, V: Array, tol: float) -> Array:
        if self._direct is not None:
            return self._direct.solve(V)
        return self._solver.solve(V, self._options.as_cg(tol))

    def _draw(
        self, operator: Operator, rng: np.random.Generator, size: int
    ) -> tuple[Array, Array]:
        """Return noise in the rows' residuals, and probes with the covariance H."""
        objective, ridge = operator.objective, operator.ridge
        signs, prior = (
            np.subtract(
                rng.integers(2, size=(*shape, size), dtype=bool), ridge.dtype.type(0.5)
            )
            for shape in (objective.outputs.shape, ridge.shape)
        )
        noise = objective.root_times(2 * signs)
        prior *= 2 * np.sqrt(ridge)[:, :, None]
        prior += apply(objective.design.T, noise)
        return noise, prior

    def _probe(self, batch: slice) -> list[Array]:
        """Refit to a batch of probes, and return sums of products of their moves."""
        operator = self._solver.operator(self._probe_options.tol / 10)
        rng = np.random.default_rng([self._seed, batch.start + self._n_probes])
        noise, V = self._draw(operator, rng, batch.stop - batch.start)
        V = operator.centred(V)
        moves, predicted = (
            apply(operator.objective.design, U)
            for U in (
                operator.solve(V, self._probe_options),
                operator.preconditioner(V),
            )
        )
        along, control = (
            np.einsum("nk,nkm->nm", direction.astype(V.dtype), a)
            for direction, a in [(self._direction, moves), (self._control, predicted)]
        )
        left = noise[self._direction == 1] - self._curvature[:, None] * along
        return [
            np.einsum("nkm,nm->nk", moves, along),
            np.einsum("nkm,nm->nk", moves, control),
            paired_inner(control, control),
            paired_inner(left, left),
        ]

    def _add_probes(self, total: int) -> None:
        batches = runs(total - self._n_probes, self._solver.n_columns)
        for batch in self.progress(batches, "probes"):
            self._sums = list(map(np.add, self._sums, self._probe(batch)))
        self._n_probes = max(total, self._n_probes)
        self._response, self._remainder, self._error = self._estimate()

    @cached_property
    def _control_mean(self) -> Array:
        """x_iᵀ P⁻¹ x_i, times the control's direction."""
        operator = self._solver.double
        mean = operator.preconditioner.responses(self._control)
        return operator.centred(mean[:, :, None])[:, :, 0]

    def _estimate(self) -> tuple[Array, Array, float]:
        """Return M_i times the direction, 1 - h_i, and the scores' relative error."""
        m, (own, cross, control, left) = self._n_probes, self._sums
        squares, products = (paired_inner(self._direction, a) for a in (own, cross))
        slope = np.maximum(products, 0) / (control + 1e-300)
        response = (own - slope[:, None] * cross) / (m - 1)
        response += slope[:, None] * self._control_mean
        unexplained = np.clip(1 - slope * products / (squares + 1e-300), 0, 1)

        # Two estimates, of h_i and of 1 - h_i, are weighed by their variances.
        leverage = self._curvature * paired_inner(self._direction, response)
        is_curved = self._curvature > _FLAT
        left = np.divide(left / m, self._curvature, np.ones_like(left), where=is_curved)
        left += JITTER
        h = leverage / (leverage + left)
        relative = unexplained * (1 + unexplained) + m * self._probe_options.tol**4
        of_left = 2 * (2 - h) * (1 - h) ** 2
        total, gap = of_left + h * relative, 1 - left - leverage
        remainder = np.clip(left + gap * of_left / total, (1 - h) / 2, 2 * (1 - h))
        response *= np.maximum(1 + gap * relative / total / (leverage + left), 0.5)[
            :, None
        ]
        errors = h * np.sqrt(2 * (2 - h) * relative / total / m)
        return (
            response,
            np.clip(remainder, JITTER, 1),
            _high(errors),
        )

    def _needed(self, error: float) -> int:
        """Count the probes that would leave this error."""
        return int(self._n_probes * (self._error / error) ** 2)

    @cached_property
    def sharper(self) -> InverseHessian | None:
        exact = self._exact
        error, most = _FINEST if exact else _FINE
        is_fine = self._needed(error) <= most and (
            self.objective.proba is None
            or _high(1 - self._remainder) < _MAX_SOFTMAX_LEVERAGE
        )
        if exact and not (exact.is_slow and is_fine):
            return exact.make()
        twin = copy(self)
        twin._add_probes(int(np.clip(self._needed(error), 2 * MIN_PROBES, most)))
        if exact and exact.solves_faster:
            twin._direct = exact.make()
            twin.max_columns = twin._direct.max_columns
        return twin if twin._direct or twin._n_probes > self._n_probes else None

    def removal(self, residuals: Array, drift: Array) -> Removal:
        if not self._n_probes:
            self._add_probes(MIN_PROBES)
            error, most = _ROUGH
            if self._exact:  # and then a probe takes some 8 iterations
                most = min(most, MIN_PROBES * self._exact.max_iter // 8)
            self._add_probes(min(self._needed(error), most))
        sizes = residuals[self._direction == 1]
        classic = self._response * sizes[:, None] + drift
        step = classic / self._remainder[:, None]
        forces = residuals + self.objective.curve(step[:, :, None])[..., 0]
        return Removal(classic, step, forces, self._remainder)
