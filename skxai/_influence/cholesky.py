"""Inverting positive definite matrices."""

import numpy as np
from scipy.linalg import cholesky, lapack

from .._utils.arrays import namespace
from .._utils.blocks import check_fits
from .._utils.typing import DeviceArray

_MAX_SIZE = 30_000


def check_exact_size(size: int, remedy: str) -> None:
    """Refuse to form a matrix that is too large to factorise."""
    if size > _MAX_SIZE:
        raise ValueError(
            f"An exact Hessian would be {size} x {size} ({8 * size**2 / 1e9:.0f} GB), "
            f"and the limit is {_MAX_SIZE}. Use {remedy}."
        )
    check_fits("An exact Hessian and its factor", (2, size, size), f"Use {remedy}.")


def inverse_factor(matrix: DeviceArray) -> DeviceArray:
    """Return the lower triangular T with TᵀT = matrix⁻¹.

    It reads the upper triangle of `matrix`, and may overwrite it.
    """
    try:
        return _inverse_factor(matrix)
    except namespace(matrix).linalg.LinAlgError:
        raise ValueError(
            "The Hessian is singular to machine precision. Set damping to a small "
            "positive number, such as 1e-6."
        ) from None


def _inverse_factor(matrix: DeviceArray) -> DeviceArray:
    n, xp = len(matrix), namespace(matrix)
    if n > 2048 and isinstance(matrix, np.ndarray):
        factor = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return lapack.dtrtri(factor, lower=1, overwrite_c=1)[0]
    # SciPy's wheels have their own BLAS threads, which fight NumPy's for about 0.1 s
    # after a switch. That is longer than a small matrix takes by halves in NumPy.
    if n <= 64:
        return xp.linalg.inv(xp.linalg.cholesky(matrix.T))
    a, b = slice(n // 2), slice(n // 2, n)
    T = xp.zeros_like(matrix)
    T[a, a] = _inverse_factor(matrix[a, a])
    coupling = T[a, a] @ matrix[a, b]
    T[b, b] = _inverse_factor(matrix[b, b] - coupling.T @ coupling)
    T[b, a] = -T[b, b] @ (coupling.T @ T[a, a])
    return T
