"""Solving H U = V from products with H alone, for many columns at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._utils.arrays import beside, namespace, to_host
from .._utils.typing import Array, DeviceArray

Product = Callable[[DeviceArray], DeviceArray]


@dataclass(frozen=True)
class SolverOptions:
    """The explainer's parameters that say how to invert the curvature."""

    solver: str
    damping: float | str
    tol: float
    max_iter: int


def solve_iteratively(
    product: Product, diagonal: DeviceArray, V: DeviceArray, options: SolverOptions
) -> DeviceArray:
    """Solve by LiSSA if `options` asks for it, or else by conjugate gradients.

    Both work on H scaled by `diagonal`, an estimate of its own. A column is done
    when its residual has fallen by `options.tol`, whatever the other columns do.
    """
    xp = namespace(V)
    scale = 1 / xp.sqrt(diagonal)[:, None]

    def scaled(vectors: DeviceArray) -> DeviceArray:
        return scale * product(scale * vectors)

    is_lissa = options.solver == "lissa"
    residual = V * scale
    step = 1 / _largest_eigenvalue(scaled, residual[:, :1]) if is_lissa else 0
    solution, direction = xp.zeros_like(residual), xp.asarray(residual, copy=True)
    result, active = xp.empty_like(residual), np.arange(V.shape[1])
    norms = initial = _dots(residual, residual)
    for iteration in range(options.max_iter + 1):
        done = norms <= options.tol**2 * initial[active]
        if done.any():
            result[:, active[done]] = solution[:, done]
            active, norms = active[~done], norms[~done]
            solution, direction, residual = (
                xp.take(a, beside(a, np.flatnonzero(~done)), axis=1)
                for a in (solution, direction, residual)
            )
        if not len(active):
            return result * scale
        if iteration == options.max_iter or not np.isfinite(norms).all():
            break
        # LiSSA sums the Neumann series: a fixed step along the residual.
        image = scaled(direction)
        length = step if is_lissa else beside(image, norms / _dots(direction, image))
        solution += length * direction
        residual -= length * image
        previous, norms = norms, _dots(residual, residual)
        direction *= 0 if is_lissa else beside(image, norms / previous)
        direction += residual
    raise RuntimeError(
        f"{'LiSSA' if is_lissa else 'Conjugate gradients'} did not converge in "
        f"{options.max_iter} iterations: the relative residual is "
        f"{np.sqrt(norms / initial[active]).max():.1e} and tol is {options.tol:g}. "
        "Raise max_iter or damping, or choose another solver."
    )


def _dots(A: DeviceArray, B: DeviceArray) -> Array:
    return to_host(namespace(A).einsum("ij,ij->j", A, B))


def _largest_eigenvalue(product: Product, like: DeviceArray) -> float:
    """Run the power method. LiSSA converges if this is over half the true value."""
    norm = namespace(like).linalg.vector_norm
    vector = beside(like, np.random.default_rng(0).normal(size=like.shape))
    for _ in range(20):
        vector = product(vector / norm(vector))
    return float(norm(vector))
