"""Damping an objective's Hessian, and choosing how to invert it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from scipy import sparse

from .._models.losses import Squared
from .._models.objective import Objective
from .._utils.blocks import check_fits
from .._utils.typing import Array
from .cholesky import check_exact_size
from .dual import Blockwise, Dual
from .hessian import JITTER, InverseHessian, gram_diagonal
from .iterative import SolverOptions
from .preconditioner import block_width
from .primal import Primal
from .probes import MIN_PROBES, Iterative, Postponed

# The largest matrix that ``solver="auto"`` factorises, and the most entries in the
# rows' leverage matrices under a softmax.
_AUTO_EXACT_SIZE, _AUTO_EXACT_CELLS = 10_000, 2**26
# The cost of a sparse operation, of an iteration's passes over one entry of a vector,
# of those over one entry of a leverage matrix, and of setting probes up.
_SPARSE_SLOWNESS, _PASSES, _CELL, _OVERHEAD = 10, 300, 5000, 1e9
_FEWEST_ITERATIONS = 4
# About a second, and the iterations of about 200 queries.
_SLOW, _MANY_ITERATIONS = 1e11, 3000


def _diagonal(objective: Objective) -> tuple[Array, float]:
    """Return the loss's share of H's diagonal, and its mean over centred features."""
    X, curvature = objective.design, objective.curvatures()
    spread = diagonal = gram_diagonal(X, curvature)
    if objective.free_intercept:
        spread = (
            diagonal - np.square(X.T @ curvature) / np.maximum(diagonal[-1], 1e-300)
        )[:-1]
    return diagonal, float(spread.mean()) if spread.size else 0.0


def invert(
    objective: Objective, options: SolverOptions, seed: int, *, may_wait: bool = False
) -> InverseHessian:
    """Return the cheapest inverse that `options` allow.

    If an exact one `may_wait` until scores need it, probes can stand in for it.
    """
    ridge, (n, n_outputs) = objective.ridge.copy(), objective.outputs.shape
    weights = ridge[: -1 if objective.free_intercept else None]  # a view
    n_curved = np.count_nonzero(objective.curvatures().any(axis=1))
    if not isinstance(options.damping, str) and options.damping:
        weights += options.damping * _diagonal(objective)[1]
    is_penalised = bool(n_curved and (np.isfinite(weights) & (weights > 0)).all())

    # Each exact form's cost, as the size of one matrix that would cost as much.
    sizes: dict[type[InverseHessian], float] = {Primal: ridge.size}
    if is_penalised:
        sizes[Dual] = n_curved * n_outputs
    if is_penalised and n_outputs > 2:
        sizes[Blockwise] = max(n * n_outputs ** (1 / 3), len(ridge) * n_outputs**0.5)
    form = min(sizes, key=sizes.__getitem__)
    iterative = partial(_iterative, objective, ridge, options, seed)
    if options.solver == "exact":
        check_exact_size(int(sizes[form]), 'solver="cg"')
        check_fits("Exact leverages", (6, n, n_outputs, n_outputs), 'Use solver="cg".')
    elif (
        options.solver != "auto"
        or sizes[form] > _AUTO_EXACT_SIZE
        or (n_outputs > 1 and n * n_outputs**2 > _AUTO_EXACT_CELLS)
    ):
        return iterative()

    exact = partial(_exact, form, objective, ridge, is_penalised, options.verbose)
    if may_wait and is_penalised and options.solver == "auto":
        postponed = _postpone(objective, sizes[form], exact)
        if postponed.max_iter >= _FEWEST_ITERATIONS:
            with suppress(RuntimeError):  # from a trial that took too many
                return iterative(postponed)
    return exact()


def _postpone(
    objective: Objective, size: float, make: Callable[[], InverseHessian]
) -> Postponed:
    """Weigh an exact inverse against probes, in dense single-precision operations."""
    X, (n, n_outputs) = objective.design, objective.outputs.shape
    slowness = _SPARSE_SLOWNESS if sparse.issparse(X) else 1
    factor = 1.5 * size**3 + size * X.size * (n_outputs + 1)
    exact = factor + 2 * size * X.size * (n_outputs + 1) + _CELL * n * n_outputs**2
    setup = _OVERHEAD + 3 * n * block_width(objective) ** 2 * n_outputs
    iteration = n_outputs * (4 * X.size * slowness + _PASSES * sum(X.shape))
    return Postponed(
        make,
        max_iter=int((exact / 2 - setup) / (MIN_PROBES * iteration)),
        # A quadratic objective's scores are exact, and stay so.
        is_slow=exact > _SLOW and not isinstance(objective.loss, Squared),
        solves_faster=factor < _MANY_ITERATIONS * iteration,
    )


def _definite(objective: Objective, ridge: Array) -> tuple[Array, Array, Array, Array]:
    """Return a ridge and a gauge that make H definite, its jitter and its diagonal."""
    diagonal = _diagonal(objective)[0]
    unit = np.where(diagonal > 0, diagonal, 1)
    # A softmax ignores a shift of all classes' weights, so H may be given any
    # curvature in that direction, and needs some where the penalty gives none.
    gauge = (ridge.shape[1] > 1) * ~ridge.any(axis=1) * unit.mean(axis=1)
    jitter = np.where(ridge > 0, 0, unit * JITTER)
    ridge = np.where(np.isinf(ridge), unit / JITTER, ridge + jitter)
    return ridge, gauge, jitter, diagonal


def _exact(
    form: type[InverseHessian],
    objective: Objective,
    ridge: Array,
    is_penalised: bool,
    verbose: int,
) -> InverseHessian:
    if form is not Primal:
        return form(objective, ridge, verbose)
    gauge, jitter = np.zeros(len(ridge)), np.zeros_like(ridge)
    if not is_penalised or ridge.shape[1] > 1:
        ridge, gauge, jitter, _ = _definite(objective, ridge)
    return Primal(objective, ridge, gauge, jitter * (not is_penalised), verbose)


def _iterative(
    objective: Objective,
    ridge: Array,
    options: SolverOptions,
    seed: int,
    exact: Postponed | None = None,
) -> Iterative:
    ridge, gauge, _, diagonal = _definite(objective, ridge)
    return Iterative(objective, ridge, gauge, diagonal, options, seed, exact)
