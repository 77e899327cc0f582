"""Damping an objective's Hessian, and choosing how to invert it."""

import numpy as np
from scipy import sparse

from .._models.objective import Objective
from .._utils.typing import Array
from .cholesky import check_exact_size
from .hessian import JITTER, Blockwise, Dual, InverseHessian, Primal, row_blocks
from .iterative import SolverOptions
from .probes import Iterative

# The largest matrix that ``solver="auto"`` factorises.
_AUTO_EXACT_SIZE = 10_000


def _diagonal(objective: Objective) -> tuple[Array, float]:
    """Return the loss's share of H's diagonal, and its mean over centred features."""
    X, curvature = objective.design, objective.curvatures()
    if sparse.issparse(X):
        diagonal = X.power(2).T @ curvature
    else:
        diagonal = np.sum(
            [np.square(X[rows]).T @ curvature[rows] for rows in row_blocks(*X.shape)],
            axis=0,
        )
    spread = diagonal
    if objective.free_intercept:
        spread = (
            diagonal - np.square(X.T @ curvature) / np.maximum(diagonal[-1], 1e-300)
        )[:-1]
    return diagonal, float(spread.mean()) if spread.size else 0.0


def invert(objective: Objective, options: SolverOptions, seed: int) -> InverseHessian:
    """Return the cheapest inverse that `options` allow."""
    ridge, (n, n_outputs) = objective.ridge.copy(), objective.outputs.shape
    weights = ridge[: -1 if objective.free_intercept else None]  # a view
    n_curved = int(objective.curvatures().any(axis=1).sum())
    if not isinstance(options.damping, str) and options.damping:
        weights += options.damping * _diagonal(objective)[1]
    is_penalised = n_curved > 0 and (np.isfinite(weights) & (weights > 0)).all()

    # Each exact form's cost, as the size of one matrix that would cost as much.
    sizes: dict[type[InverseHessian], float] = {Primal: ridge.size}
    if is_penalised:
        sizes[Dual] = n_curved * n_outputs
    if is_penalised and n_outputs > 2:
        sizes[Blockwise] = max(n * n_outputs ** (1 / 3), len(ridge) * n_outputs**0.5)
    form = min(sizes, key=sizes.__getitem__)
    if options.solver == "exact":
        check_exact_size(int(sizes[form]), 'solver="cg"')
    is_exact = options.solver == "exact" or (
        options.solver == "auto" and sizes[form] <= _AUTO_EXACT_SIZE
    )
    if is_exact and form is not Primal:
        return form(objective, ridge)

    gauge, jitter = np.zeros(len(ridge)), np.zeros_like(ridge)
    if not is_penalised or n_outputs > 1 or not is_exact:
        diagonal = _diagonal(objective)[0]
        unit = np.where(diagonal > 0, diagonal, 1)
        # A softmax ignores a shift of all classes' weights, so H may be given any
        # curvature in that direction, and needs some where the penalty gives none.
        gauge = (n_outputs > 1) * ~ridge.any(axis=1) * unit.mean(axis=1)
        jitter = np.where(ridge > 0, 0, unit * JITTER)
        ridge = np.where(np.isinf(ridge), unit / JITTER, ridge + jitter)
    if is_exact:
        return Primal(objective, ridge, gauge, jitter * (not is_penalised))
    return Iterative(objective, ridge, gauge, diagonal, options, seed)
