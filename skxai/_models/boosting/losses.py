"""The losses that boosters minimise, with the derivatives that their leaves use.

Margins and labels have shape (outputs, rows). Under a softmax, labels are one-hot.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

from ..._utils.typing import Array


class Derivatives(NamedTuple):
    """What a leaf sums over its rows, and how each changes with the row's margin.

    The curvature is what the library divides by, which need not be the gradient's
    slope. None stands for a curvature that does not change.
    """

    gradient: Array
    gradient_slope: Array
    curvature: Array
    curvature_slope: Array | None


class Loss(ABC):
    """A loss, and the link from a prediction to its margin."""

    #: The log-odds that a unit of a classifier's margin stands for.
    log_odds_scale = 1.0

    @abstractmethod
    def __call__(self, margins: Array, y: Array) -> Array:
        """Return the loss of each output and row, up to a term in `y` alone."""

    @abstractmethod
    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        """Return the derivatives for each output and row."""

    def deviance(self, margins: Array, y: Array) -> Array:
        """Return each row's loss, less that of a perfect prediction."""
        return self(margins, y).sum(axis=0)

    def predict(self, margins: Array) -> Array:
        """Return the predictions or probabilities."""
        return margins

    def prediction_slope(self, margins: Array) -> Array:
        """Return the derivative of each prediction by its own margin."""
        return np.ones_like(margins)

    def link(self, predictions: Array) -> Array:
        """Return the margins that give these predictions."""
        return predictions


class SquaredError(Loss):
    """Half the squared residual."""

    def __call__(self, margins: Array, y: Array) -> Array:
        return (margins - y) ** 2 / 2

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        ones = np.ones_like(margins)
        return Derivatives(margins - y, ones, ones, None)


@dataclass
class Logistic(Loss):
    """The log loss of a sigmoid, for each output on its own."""

    log_odds_scale: float = 1.0

    def __call__(self, margins: Array, y: Array) -> Array:
        log_odds = self.log_odds_scale * margins
        return np.logaddexp(0, log_odds) - y * log_odds

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        scale = self.log_odds_scale
        # Several times as fast as `expit`, and a pass calls this for every tree.
        with np.errstate(over="ignore"):
            p = 1 / (1 + np.exp(-scale * margins))
        slope = scale * p
        curvature = slope * (scale - slope)
        return Derivatives(
            scale * (p - y), curvature, curvature, curvature * (scale - 2 * slope)
        )

    def predict(self, margins: Array) -> Array:
        return expit(self.log_odds_scale * margins)

    def prediction_slope(self, margins: Array) -> Array:
        return self.log_odds_scale * self.predict(margins) * self.predict(-margins)

    def link(self, predictions: Array) -> Array:
        return logit(predictions) / self.log_odds_scale


@dataclass
class Exponential(Logistic):
    """AdaBoost's loss, whose margin is half the log-odds."""

    log_odds_scale: float = 2.0

    def __call__(self, margins: Array, y: Array) -> Array:
        return np.exp((1 - 2 * y) * margins)

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        loss = self(margins, y)
        gradient = (1 - 2 * y) * loss
        return Derivatives(gradient, loss, loss, gradient)


@dataclass
class Softmax(Loss):
    """The log loss of a softmax, with the Hessian's diagonal times a factor.

    A class's probability p_k changes with margin j at the rate p_k (δ_kj - p_j). The
    slopes hold the factor of (δ_kj - p_j), which ties the classes together.
    """

    factor: float = 1.0

    def __call__(self, margins: Array, y: Array) -> Array:
        return -y * log_softmax(margins, axis=0)

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        p = self.predict(margins)
        scaled = self.factor * p
        return Derivatives(p - y, p, scaled * (1 - p), scaled * (1 - 2 * p))

    def predict(self, margins: Array) -> Array:
        return softmax(margins, axis=0)

    def prediction_slope(self, margins: Array) -> Array:
        return np.exp(margins)  # of the inverse of `link`, before it is normalised

    def link(self, predictions: Array) -> Array:
        return np.log(predictions)


@dataclass
class Tweedie(Loss):
    """The Tweedie deviance under a log link. Power 1 is Poisson and 2 is gamma."""

    power: float
    #: Multiplies the curvature, to shorten the steps.
    factor: float = 1.0

    def __call__(self, margins: Array, y: Array) -> Array:
        first, second = (
            np.exp(rate * margins) / rate if rate else margins
            for rate in (1 - self.power, 2 - self.power)
        )
        return second - y * first

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        a, b = 1 - self.power, 2 - self.power
        first, second = y * np.exp(a * margins), np.exp(b * margins)
        slope = b * second - a * first
        third = b**2 * second - a**2 * first
        return Derivatives(
            second - first, slope, self.factor * slope, self.factor * third
        )

    def deviance(self, margins: Array, y: Array) -> Array:
        best = np.log(np.maximum(y, 1e-300))
        return (self(margins, y) - np.where(y > 0, self(best, y), 0)).sum(axis=0)

    def predict(self, margins: Array) -> Array:
        return np.exp(margins)

    def prediction_slope(self, margins: Array) -> Array:
        return np.exp(margins)

    def link(self, predictions: Array) -> Array:
        return np.log(predictions)


@dataclass
class Huber(Loss):
    """Squared within `delta` of the label, and linear beyond."""

    delta: float

    def __call__(self, margins: Array, y: Array) -> Array:
        inner = np.minimum(abs(margins - y), self.delta)
        return inner * (abs(margins - y) - inner / 2)

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        inside = (abs(margins - y) < self.delta).astype(float)
        gradient = np.clip(margins - y, -self.delta, self.delta)
        return Derivatives(gradient, inside, inside, None)


@dataclass
class PseudoHuber(Loss):
    """A smooth `Huber` loss."""

    delta: float

    def __call__(self, margins: Array, y: Array) -> Array:
        return self.delta * (np.hypot(self.delta, margins - y) - self.delta)

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        error = margins - y
        root = np.hypot(1, error / self.delta)
        curvature = root**-3
        third = -3 * error * curvature / (self.delta * root) ** 2
        return Derivatives(error / root, curvature, curvature, third)


@dataclass
class Fair(Loss):
    """LightGBM's robust loss, whose gradient levels off at `c`."""

    c: float

    def __call__(self, margins: Array, y: Array) -> Array:
        ratio = abs(margins - y) / self.c
        return self.c**2 * (ratio - np.log1p(ratio))

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        error = margins - y
        shrink = self.c / (abs(error) + self.c)
        third = -2 * np.sign(error) * shrink**3 / self.c
        return Derivatives(shrink * error, shrink**2, shrink**2, third)


class SquaredLogError(Loss):
    """Half the squared error of log(1 + prediction), with XGBoost's two floors."""

    _FLOOR = 1e-6

    def __call__(self, margins: Array, y: Array) -> Array:
        return np.log(np.maximum(margins + 1, self._FLOOR) / (y + 1)) ** 2 / 2

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        shifted = np.maximum(margins + 1, self._FLOOR)
        error, is_free = np.log(shifted / (y + 1)), shifted > self._FLOOR
        slope = (1 - error) / shifted**2
        third = (2 * error - 3) / shifted**3 * is_free * (slope > self._FLOOR)
        return Derivatives(
            error / shifted, slope * is_free, np.maximum(slope, self._FLOOR), third
        )


@dataclass
class Pinball(Loss):
    """The loss of a quantile. At 0.5, and scaled by 2, it is the absolute error."""

    quantile: float
    scale: float = 1.0

    def __call__(self, margins: Array, y: Array) -> Array:
        return (margins - y) * self.derivatives(margins, y).gradient

    def derivatives(self, margins: Array, y: Array) -> Derivatives:
        gradient = self.scale * ((margins > y) - self.quantile)
        return Derivatives(gradient, np.zeros_like(y), np.ones_like(y), None)
