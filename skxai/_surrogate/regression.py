"""Weighing samples by their distance, and fitting a linear model to them."""

from typing import NamedTuple

import numpy as np

from .._utils.typing import Array

# For features of about unit size, it settles ties and shrinks next to nothing.
_RIDGE = 1e-10


def kernel_weights(distances: Array, width: float) -> Array:
    """Return exp(-distance² / width²), scaled so that the largest is 1."""
    squares = np.square(distances, dtype=np.float64)
    return np.exp((squares.min() - squares) / width**2)


class LinearFit(NamedTuple):
    """A weighted least-squares fit to each of k outputs."""

    #: Shape (features, k).
    coef: Array
    intercept: Array
    r2: Array
    #: The covariance of an output's coefficients is this matrix times its `noise`.
    spread: Array
    noise: Array
    #: How many equally weighted samples would be worth as much (Kish 1965).
    effective_size: float

    @property
    def std_error(self) -> Array:
        """The standard errors that independent samples would give, like `coef`."""
        return np.sqrt(np.outer(self.spread.diagonal().clip(min=1e-300), self.noise))


def fit_linear(features: Array, outputs: Array, weights: Array) -> LinearFit:
    """Fit outputs of shape (samples, k). A constant output gets exact zeros."""
    weights = weights / weights.sum()
    centre, shifted = weights @ features, outputs - outputs[0]
    Z, Y = features - centre, shifted - weights @ shifted
    weighted = weights[:, None] * Z
    gram = weighted.T @ Z
    inverse = np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))
    coef = inverse @ (weighted.T @ Y)

    unexplained, total = weights @ np.square(Y - Z @ coef), weights @ np.square(Y)
    leverage = inverse @ (weighted.T @ weighted)
    freedom = 1 - weights @ weights - leverage.trace()
    return LinearFit(
        coef=coef,
        intercept=weights @ outputs - centre @ coef,
        r2=1 - unexplained / np.where(total > 0, total, 1),
        spread=leverage @ inverse,
        noise=unexplained / freedom if freedom > 1e-6 else np.full_like(total, np.inf),
        effective_size=float(1 / (weights @ weights)),
    )
