"""The margins that a booster starts from, and each training row's effect on them."""

from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array
from .losses import Loss
from .quantiles import Quantile, quantiles
from .rounds import Round, Tree


class Intercept(NamedTuple):
    """A value for each output, and its (outputs, rows) derivatives by log weights."""

    values: Array
    by_weight: Array


def from_mean(loss: Loss, y: Array, weights: Array) -> Intercept:
    """Return the link of the mean label."""
    shares = weights / weights.sum()
    mean = (y @ shares)[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        values = loss.link(mean)
        by_weight = shares * (y - mean) / loss.prediction_slope(values)
    # A class without rows starts at a bound that no row moves.
    return Intercept(
        np.nan_to_num(values[:, 0], neginf=-35, posinf=35), _finite(by_weight)
    )


def centred(intercept: Intercept) -> Intercept:
    """Shift a softmax's intercept so that it sums to 0."""
    return Intercept(*(part - part.mean(axis=0) for part in intercept))


def from_newton_step(loss: Loss, y: Array, weights: Array) -> Intercept:
    """Return one unpenalised Newton step from a margin of 0."""
    g, _, h, _ = loss.derivatives(np.zeros_like(y), y)
    curvature = (h @ weights)[:, None]
    values = -(g @ weights)[:, None] / curvature
    return Intercept(values[:, 0], -weights * (g + values * h) / curvature)


def from_quantile(
    loss: Loss, y: Array, weights: Array, quantile: float, stored: Array | None = None
) -> Intercept:
    """Return a quantile of the labels, interpolated as `stored` is if that can be."""
    leaves = np.zeros(len(weights), np.intp)
    if stored is None:
        (stored,) = quantiles(leaves, y[0], weights, np.array([[quantile]]))
    stump = Round([Tree(0, 0, stored, rate=1)], [leaves], np.zeros_like(y), y, weights)
    (step,) = Quantile(quantile).steps(loss, stump)[0].trees
    return Intercept(step.values, step.scale * step.by_weight[None])


def reproduces(intercept: Intercept, stored: Array) -> bool:
    """Tell whether a rebuilt intercept is the stored one, up to single precision."""
    standard_error = np.linalg.norm(intercept.by_weight, axis=1)
    allowed = 1e-5 * abs(stored) + 1e-2 * standard_error + 1e-12
    return bool((abs(intercept.values - stored) <= allowed).all())


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
