"""Training losses, with their derivatives by a model's outputs.

Outputs and labels have the outputs on their last axis. Labels are one-hot for
`Softmax`, -1 or 1 for other classification losses, and numbers for regression.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logsumexp, softmax, xlogy

from .._utils.typing import Array

# The rows in a hinge's band, beside those on its kink.
_FEWEST_NEAR, _MOST_NEAR = 60, 400
_TEMPERATURE = 0.03


class Loss(ABC):
    """A convex loss. All but `Softmax` are a function of one output."""

    @abstractmethod
    def value(self, f: Array, y: Array) -> Array:
        """Return the loss, with a last axis of length 1."""

    @abstractmethod
    def gradient(self, f: Array, y: Array) -> Array:
        """Return the derivative by the outputs `f`."""

    @abstractmethod
    def root(self, f: Array, y: Array) -> Array:
        """Return matrices L, (rows, outputs, outputs), where L Lᵀ is the Hessian."""


class Softmax(Loss):
    """Cross-entropy."""

    def value(self, f: Array, y: Array) -> Array:
        return logsumexp(f, axis=-1, keepdims=True) - (f * y).sum(-1, keepdims=True)

    def gradient(self, f: Array, y: Array) -> Array:
        return softmax(f, axis=-1) - y

    def root(self, f: Array, y: Array) -> Array:
        p = softmax(f, axis=-1)
        return (np.eye(p.shape[1], dtype=p.dtype) - p[:, :, None]) * np.sqrt(p)[
            :, None, :
        ]


class Logistic(Loss):
    """log(1 + exp(-y f))."""

    def value(self, f: Array, y: Array) -> Array:
        # As np.logaddexp, which is several times slower.
        margin = y * f
        return np.log1p(np.exp(-np.abs(margin))) - np.minimum(margin, 0)

    def gradient(self, f: Array, y: Array) -> Array:
        return -y * expit(-y * f)

    def root(self, f: Array, y: Array) -> Array:
        return np.sqrt(expit(f) * expit(-f))[..., None]


class Squared(Loss):
    """(f - y)²."""

    def value(self, f: Array, y: Array) -> Array:
        return np.square(f - y)

    def gradient(self, f: Array, y: Array) -> Array:
        return 2 * (f - y)

    def root(self, f: Array, y: Array) -> Array:
        return np.full((len(f), 1, 1), np.sqrt(2), dtype=f.dtype)


@dataclass(frozen=True)
class Excess(Loss):
    """A loss on how far an output falls short of the margin, or outside a tube.

    It is the square of that excess up to `linear_from`, and linear beyond.
    """

    #: Half the width of a regressor's tube. None for a classifier's margin.
    epsilon: float | None = None
    linear_from: float = np.inf

    def excess(self, f: Array, y: Array) -> tuple[Array, Array]:
        """Return the excess, and its derivative by `f`."""
        if self.epsilon is None:
            return 1 - y * f, -y
        return np.abs(f - y) - self.epsilon, np.sign(f - y)

    def value(self, f: Array, y: Array) -> Array:
        excess = self.excess(f, y)[0]
        capped = np.clip(excess, 0, self.linear_from)
        return capped * (2 * excess - capped)

    def gradient(self, f: Array, y: Array) -> Array:
        excess, side = self.excess(f, y)
        return 2 * np.clip(excess, 0, self.linear_from) * side

    def root(self, f: Array, y: Array) -> Array:
        excess = self.excess(f, y)[0]
        return np.sqrt(2.0 * ((excess > 0) & (excess < self.linear_from)))[..., None]


@dataclass(frozen=True)
class Hinge(Excess):
    """The excess itself, with the curvature of t log(1 + exp(excess / t))."""

    #: How far from the kink the solver is known to leave the rows that are on it.
    tolerance: float = 0
    temperature: float = _TEMPERATURE
    #: Rows this near to the kink are those that a removal could bring onto it.
    band: float = np.inf

    def nearest_kink(self, f: Array, y: Array) -> tuple[Array, Array, Array]:
        """Return how far each output lies above a kink, and the slopes on each side."""
        excess, side = (a[:, 0] for a in self.excess(f, y))
        if self.epsilon == 0:
            return excess * side, -np.ones_like(side), np.ones_like(side)
        return excess * side, np.minimum(side, 0), np.maximum(side, 0)

    def tolerances(self, f: Array, y: Array) -> Array:
        """List the distances within which rows may be on the kink, least first."""
        ladder = self._unit(f, y) * np.logspace(-5, -2, 4)
        return np.unique(np.maximum(ladder, self.tolerance))

    def _unit(self, f: Array, y: Array) -> float:
        if self.epsilon is None:
            return 1
        return float(np.abs(f - y).mean() + 1e-3 * y.std()) or 1

    def fitted_to(self, f: Array, y: Array) -> "Hinge":
        """Set the temperature and the band for these outputs."""
        gaps = np.sort(np.abs(self.excess(f, y)[0]), axis=None)
        least, *_, most = np.repeat(self.tolerances(f, y), 2)
        n_on = int(gaps.searchsorted(least))
        n_near = n_on + min(
            3 * n_on + _FEWEST_NEAR, _MOST_NEAR, (len(gaps) - n_on) // 2
        )
        return replace(
            self,
            # SGD may stop with no row near the margin, which would leave no curvature.
            temperature=gaps[:3].max(initial=_TEMPERATURE * self._unit(f, y)),
            band=max(gaps[min(n_near, len(gaps) - 1)], most),
        )

    def value(self, f: Array, y: Array) -> Array:
        return np.maximum(self.excess(f, y)[0], 0)

    def gradient(self, f: Array, y: Array) -> Array:
        excess, side = self.excess(f, y)
        return (excess > 0) * side

    @property
    def _jump(self) -> int:
        """The rise in slope at a kink. A tube of no width has both in one place."""
        return 2 if self.epsilon == 0 else 1

    def root(self, f: Array, y: Array) -> Array:
        scaled = self.excess(f, y)[0] / self.temperature
        curvature = expit(scaled) * expit(-scaled) * self._jump / self.temperature
        return np.sqrt(curvature * (np.abs(scaled) < 8))[..., None]

    def band_root(self, f: Array, y: Array) -> Array:
        """Return `root` with the kink's curvature spread evenly over the band."""
        is_near = np.abs(self.excess(f, y)[0]) <= self.band
        return np.sqrt(is_near * self._jump / (2 * self.band))[..., None]


@dataclass(frozen=True)
class Tweedie(Loss):
    """The Tweedie deviance of a mean `f`, or exp(f) under the log link."""

    power: float
    log_link: bool

    def _mean(self, f: Array) -> Array:
        return np.exp(f) if self.log_link else f

    def value(self, f: Array, y: Array) -> Array:
        mean, p = self._mean(f), self.power
        if p == 0:
            return np.square(y - mean)
        if p == 1:
            return 2 * (xlogy(y, y / mean) - y + mean)
        if p == 2:
            return 2 * (np.log(mean / y) + y / mean - 1)
        constant = np.maximum(y, 0) ** (2 - p) / ((1 - p) * (2 - p))
        return 2 * (
            constant - y * mean ** (1 - p) / (1 - p) + mean ** (2 - p) / (2 - p)
        )

    def gradient(self, f: Array, y: Array) -> Array:
        mean = self._mean(f)
        return 2 * (mean - y) * mean ** (self.log_link - self.power)

    def root(self, f: Array, y: Array) -> Array:
        mean, exponent = self._mean(f), self.log_link - self.power
        curvature = mean ** (exponent + self.log_link)
        if exponent:
            curvature = curvature * (1 + exponent * (mean - y) / mean)
        # Outside powers 1 to 2 a row's own curvature can be negative.
        return np.sqrt(2 * np.maximum(curvature, 0))[..., None]
