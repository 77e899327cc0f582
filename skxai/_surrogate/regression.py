"""Weighing samples by their distance, and fitting a linear model to them."""

from typing import NamedTuple

import numpy as np

from .._utils.threads import one_blas_thread
from .._utils.typing import Array

# Relative to a feature's variance. It settles ties and shrinks next to nothing.
RIDGE = 1e-10


def kernel_weights(distances: Array, width: float) -> Array:
    """Return exp(-distance² / width²), scaled so that the largest is 1."""
    squares = np.square(distances, dtype=np.float64)
    return np.exp((squares.min() - squares) / width**2)


def effective_size(weights: Array) -> Array:
    """Count the equally weighted samples that would be worth as much (Kish 1965)."""
    return weights.sum() ** 2 / (weights @ weights)


def r_squared(outputs: Array, errors: Array, weights: Array) -> Array:
    """Return the share of the weighted variance explained: 1 if there is none."""
    shares = weights / weights.sum()
    total, left = (
        shares @ np.square(x - shares @ x) for x in (outputs - outputs[0], errors)
    )
    return 1 - left / np.where(total > 0, total, np.inf)


class LinearFit(NamedTuple):
    """A weighted least-squares fit to each of k outputs."""

    #: Shape (features, k).
    coef: Array
    #: Like `coef`: the standard errors that independent samples would give.
    std_error: Array
    intercept: Array
    r2: Array


@one_blas_thread()
def fit_linear(features: Array, outputs: Array, weights: Array) -> LinearFit:
    """Fit outputs of shape (samples, k) on features of about unit size."""
    shares, shifted = weights / weights.sum(), outputs - outputs[0]
    Z, Y = features - shares @ features, shifted - shares @ shifted
    weighted = shares * Z.T
    readout = np.linalg.inv(weighted @ Z + RIDGE * np.eye(Z.shape[1])) @ weighted
    coef = readout @ Y
    errors = Y - Z @ coef
    freedom = 1 - shares @ shares - np.einsum("fs,sf,s", readout, Z, shares)
    variance = np.outer(np.square(readout).sum(axis=1), shares @ np.square(errors))
    return LinearFit(
        coef=coef,
        std_error=np.sqrt(variance / freedom) if freedom > 1e-6 else coef + np.inf,
        intercept=shares @ outputs - shares @ features @ coef,
        r2=r_squared(outputs, errors, weights),
    )
