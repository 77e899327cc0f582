"""Solving H U = V from products with H alone, for many columns at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .._utils.arrays import beside, namespace, to_host
from .._utils.typing import Array, DeviceArray

#: Multiplies a matrix into some columns, and returns a new array.
Product = Callable[[DeviceArray], DeviceArray]


@dataclass(frozen=True)
class SolverOptions:
    """The explainer's parameters that say how to invert the curvature."""

    solver: str
    damping: float | str
    tol: float
    max_iter: int
    verbose: int = 0

    def as_cg(self, tol: float) -> "SolverOptions":
        """Return the options of a solve that prepares the queries' own."""
        return replace(self, solver="cg", tol=tol)


def solve_iteratively(
    product: Product, precondition: Product, V: DeviceArray, options: SolverOptions
) -> DeviceArray:
    """Solve by LiSSA if `options` asks for it, or else by conjugate gradients.

    `precondition` approximates H⁻¹, and gives the norm of a residual. A column is
    done when that has fallen by `options.tol`, whatever the other columns do.
    """
    xp, is_lissa = namespace(V), options.solver == "lissa"
    step = 1 / _largest_eigenvalue(product, precondition, V[:, :1]) if is_lissa else 0
    result, residual = xp.zeros_like(V), xp.asarray(V, copy=True)
    solution, columns = result, np.arange(V.shape[1])
    direction = precondition(residual)
    norms = initial = _dots(residual, direction)
    for iteration in range(options.max_iter + 1):
        is_active = ~(norms <= options.tol**2 * initial)
        # Columns that are done stand still, until dropping them is worth a copy.
        if 3 * is_active.sum() <= 2 * len(columns):
            if solution is not result:
                result[:, columns] = solution
            if not is_active.any():
                return result
            kept = np.flatnonzero(is_active)
            columns, norms, initial, is_active = (
                a[kept] for a in (columns, norms, initial, is_active)
            )
            solution, direction, residual = (
                xp.take(a, beside(a, kept), axis=1)
                for a in (solution, direction, residual)
            )
        if iteration == options.max_iter or not np.isfinite(norms).all():
            break
        # LiSSA sums the Neumann series: a fixed step along the residual.
        image = product(direction)
        length = (
            step * is_active
            if is_lissa
            else _ratio(norms, _dots(direction, image), is_active)
        )
        # In place, as a pass over these arrays costs as much as a sparse product's.
        image *= beside(image, length)
        direction *= beside(image, length)
        residual -= image
        solution += direction
        image = precondition(residual)
        previous, norms = norms, _dots(residual, image)
        if not is_lissa:
            direction *= beside(image, _ratio(norms, previous * length, is_active))
            image += direction
        direction = image
    raise RuntimeError(
        f"{'LiSSA' if is_lissa else 'Conjugate gradients'} did not converge in "
        f"{options.max_iter} iterations: the relative residual is "
        f"{np.sqrt(_ratio(norms, initial, is_active)).max():.1e} and tol is "
        f"{options.tol:g}. Raise max_iter or damping, or choose another solver."
    )


def _dots(A: DeviceArray, B: DeviceArray) -> Array:
    if A.shape[1] == 1:  # which BLAS sums faster, and with less rounding
        return to_host(A.T @ B)[0].astype(np.float64)
    return to_host(namespace(A).einsum("ij,ij->j", A, B)).astype(np.float64)


def _ratio(a: Array, b: Array, where: Array) -> Array:
    return np.divide(a, b, out=np.zeros_like(a), where=where)


def _largest_eigenvalue(
    product: Product, precondition: Product, like: DeviceArray
) -> float:
    """Run the power method. LiSSA converges if this is over half the true value."""
    image = beside(like, np.random.default_rng(0).normal(size=like.shape))
    vector = precondition(image)
    for _ in range(30):
        image = product(vector)
        previous, vector = vector, precondition(image)
        squares = float(_dots(image, vector)[0])
        value = squares / float(_dots(image, previous)[0])
        vector /= squares**0.5
    return value
