"""A smooth convex model without some rows, by Newton steps from its fitted weights.

Summing the rows' effects is one step under the Hessian of all rows. It misses that rows
cover for one another. Here each step has the remaining rows' own gradient and Hessian,
so a few steps arrive where a refit would.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from .._models.losses import Hinge
from .._models.objective import ConvexModel, Objective
from .._utils.typing import Array, Matrix
from .hessian import gram_diagonal

#: Applies an approximate inverse of the Hessian to (features, outputs, columns) values.
Preconditioner = Callable[[Array], Array]

_MAX_STEPS, _MAX_HALVINGS = 50, 30
# Steps end once the squared Newton step is this share of the first.
_TOLERANCE = 1e-6


def is_smooth(convex: ConvexModel) -> bool:
    """Tell whether it has no kink, in the loss or the penalty, to stop Newton steps."""
    return all(
        np.isfinite(own.ridge).all()
        and np.allclose(own.pull, own.ridge * own.coef)
        and not isinstance(own.loss, Hinge)
        for own in convex.objectives
    )


def is_penalised(convex: ConvexModel) -> bool:
    """Tell whether the optimum is unique, whichever rows are left."""
    return all(own.ridge[own.is_weight].all() for own in convex.objectives)


@dataclass(frozen=True)
class Optimum:
    """One objective at its minimum, on the rows that are left."""

    full: Objective
    reduced: Objective
    #: The inverse of the Hessian of all rows, where that is cheap to apply.
    inverse: Preconditioner | None

    def without(self, removed: Array) -> "Optimum":
        """Go from here to the minimum without the rows in the mask `removed`."""
        full, shares = self.full, self.full.penalty_shares
        ridge = full.ridge * (1 if shares is None else 1 - shares[removed].sum())
        now = self._at(self.reduced.coef, weights=full.weights * ~removed, ridge=ridge)
        goal = 1e-15 * abs(now.value)
        for _ in range(_MAX_STEPS):
            gradient = now.reduced.gradient()
            step = now.solve(-gradient, rtol=1e-2)
            decrement = -float((gradient * step).sum())
            goal = max(goal, _TOLERANCE * decrement)
            for length in 0.5 ** np.arange(_MAX_HALVINGS):
                with np.errstate(all="ignore"):  # a long step may overflow
                    trial = now._at(now.reduced.coef + length * step)
                    if trial.value <= now.value - 1e-4 * length * decrement + goal:
                        now = trial
                        break
            if decrement <= goal or now is not trial:
                break
        return now

    def _at(self, coef: Array, **changes: Any) -> "Optimum":
        pull = changes.get("ridge", self.reduced.ridge) * coef
        return replace(
            self, reduced=replace(self.reduced, coef=coef, pull=pull, **changes)
        )

    @cached_property
    def value(self) -> float:
        """The objective."""
        own, kept = self.reduced, self.reduced.weights > 0
        losses = own.loss.value(own.outputs[kept], own.labels[kept])[:, 0]
        return float(own.weights[kept] @ losses + (own.pull * own.coef).sum() / 2)

    def solve(self, vector: Array, rtol: float) -> Array:
        """Return H⁻¹ times values like `coef`, by conjugate gradients."""
        own, shape = self.reduced, (*vector.shape, 1)
        design, transposed = own.design, own.design.T

        def product(flat: Array) -> Array:
            values = flat.reshape(vector.shape)
            curved = own.curve((design @ values)[:, :, None])[:, :, 0]
            return (transposed @ curved + own.ridge * values).ravel()

        inverse = self.inverse or self._by_diagonal()
        size = vector.size, vector.size
        solved, _ = cg(
            LinearOperator(size, product, dtype=float),
            vector.ravel(),
            rtol=rtol,
            maxiter=1000,
            M=LinearOperator(size, lambda v: inverse(v.reshape(shape)), dtype=float),
        )
        return solved.reshape(vector.shape)

    def _by_diagonal(self) -> Preconditioner:
        own = self.reduced
        diagonal = gram_diagonal(own.design, own.curvatures()) + own.ridge
        return lambda values: values / np.where(diagonal > 0, diagonal, 1)[:, :, None]

    def support(self, features: Matrix, direction: Array) -> Array:
        """Return each row's effect on one query's outputs, along `direction`."""
        own = self.reduced
        response = self.solve(features.T @ direction[None], rtol=1e-3)
        return -((own.design @ response) * own.residuals).sum(axis=1)
