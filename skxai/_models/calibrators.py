"""The maps from a classifier's response to probabilities, and how each was fitted.

Platt's sigmoid and a temperature minimise a cross-entropy over the calibration rows.
With gradient g and Hessian H by their parameters, a calibration row's removal moves
them by one Newton step, and a change df in the rows' responses by -H⁻¹ (dg/df) df.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit, softmax
from sklearn.base import clone

from .._utils.sklearn_private import SigmoidCalibration
from .._utils.typing import Array, Estimator
from .links import normalised

# Rows whose removal is too large for one Newton step are really refitted without.
_MAX_REFITS, _SMALL_STEP = 20, 0.05


class Sensitivity(NamedTuple):
    """How a calibrator's parameters depend on its rows."""

    #: (parameters, rows) their values with each row, minus without it.
    own: Array
    #: (parameters, rows, columns) their derivatives by each row's response.
    by_response: Array


class Calibrator:
    """scikit-learn's `fitted` calibrators, which read the classifier's `method`."""

    def __init__(self, fitted: list[Estimator], method: str) -> None:
        self.fitted, self.method = fitted, method

    @property
    def step(self) -> float:
        """A change of the response over which to take the slope."""
        return 1e-6

    def combine(self, parts: Sequence[Callable[[str], Array]], method: str) -> Array:
        """Return the probabilities of one part."""
        pairs = zip(self.fitted, self.scores(parts[0](self.method)).T, strict=True)
        return normalised(np.column_stack([each.predict(f) for each, f in pairs]))

    def scores(self, response: Array) -> Array:
        """Return the column that each of `fitted` reads: of two classes, the second."""
        return response[:, -len(self.fitted) :]

    def truth(self, targets: Array) -> Array:
        """Return the 0 or 1 that each of `fitted` was given for each row."""
        n = len(self.fitted)
        return (targets[:, None] == np.arange(max(n, 2))[-n:]).astype(int)

    def _data(self, response: Array, targets: Array) -> list[tuple[Array, Array]]:
        """Return what each of `fitted` was fitted to."""
        return list(zip(self.scores(response).T, self.truth(targets).T, strict=True))

    def fits(self, response: Array, targets: Array, weights: Array) -> bool:
        """Tell whether fitting to these rows again gives the same probabilities."""
        gaps = [
            np.abs(clone(each).fit(f, y, weights).predict(f) - each.predict(f)).mean()
            for each, (f, y) in zip(
                self.fitted, self._data(response, targets), strict=True
            )
        ]
        return bool(max(gaps) < 2e-4)


class Parametric(Calibrator, ABC):
    """A calibrator with a few parameters."""

    @property
    def parameters(self) -> Array:
        """Their fitted values."""
        return np.concatenate([self.parameters_of(each) for each in self.fitted])

    def combine(self, parts: Sequence[Callable[[str], Array]], method: str) -> Array:
        """Return the probabilities of one part, at the fitted parameters."""
        return self.proba(parts[0](self.method), self.parameters[None])

    @abstractmethod
    def proba(self, response: Array, parameters: Array) -> Array:
        """Return probabilities, given a row of parameters for each response."""

    @abstractmethod
    def sensitivity(
        self, response: Array, targets: Array, weights: Array
    ) -> Sensitivity:
        """Differentiate the fit to these calibration rows."""

    def _newton(
        self,
        fitted: Estimator,
        data: tuple[Array, Array, Array],
        gradients: Array,
        hessians: Array,
        by_scores: Array,
        left_behind: Array | float = 0,
    ) -> Sensitivity:
        """Combine each row's derivatives. `data` is what `fitted` was fitted to."""
        hessian = hessians.sum(axis=0)
        inverse = np.linalg.pinv(hessian, hermitian=True)
        rest = np.linalg.pinv(hessian - hessians, hermitian=True)
        own = np.einsum("rab,rb->ra", rest, left_behind - gradients)
        sizes = np.einsum("ra,ab,rb->r", own, hessian, own)
        for row in np.argsort(-sizes)[: min(_MAX_REFITS, (sizes > _SMALL_STEP).sum())]:
            twin = clone(fitted).fit(*(np.delete(a, row, axis=0) for a in data))
            own[row] = self.parameters_of(fitted) - self.parameters_of(twin)
        return Sensitivity(own.T, -np.einsum("ab,rb...->ar...", inverse, by_scores))

    @abstractmethod
    def parameters_of(self, fitted: Estimator) -> Array:
        """Read one of scikit-learn's calibrators."""


class Sigmoid(Parametric):
    """1 / (1 + exp(a f + b)) for each class (Platt 1999)."""

    def parameters_of(self, fitted: Estimator) -> Array:
        return np.array([fitted.a_, fitted.b_], dtype=np.float64)

    def proba(self, response: Array, parameters: Array) -> Array:
        logits = -(parameters[:, ::2] * self.scores(response) + parameters[:, 1::2])
        if len(self.fitted) == 1:
            return expit(np.hstack([-logits, logits]))
        return normalised(expit(logits))

    def sensitivity(
        self, response: Array, targets: Array, weights: Array
    ) -> Sensitivity:
        n_maps, (n, width) = len(self.fitted), response.shape
        found = [
            self._one(fitted, *data, weights)
            for fitted, data in zip(
                self.fitted, self._data(response, targets), strict=True
            )
        ]
        by_response = np.zeros((n_maps, 2, n, width))
        for k, each in enumerate(found):
            by_response[k, ..., width - n_maps + k] = each.by_response
        return Sensitivity(
            np.vstack([each.own for each in found]),
            by_response.reshape(-1, n, width),
        )

    def _one(self, fitted: Estimator, f: Array, truth: Array, w: Array) -> Sensitivity:
        a, b = self.parameters_of(fitted)
        p, features = expit(-(a * f + b)), np.column_stack([f, np.ones(len(f))])
        # Platt's labels lie inside 0 and 1, by less the more rows their class has.
        sign, count = 2 * truth - 1, np.bincount(truth, w, 2)[truth]
        errors = w * (p - (truth - sign / (count + 2)))
        label_change = sign * (1 / (count + 2) - 1 / (count - w + 2))
        weighted = w[:, None] * features
        classmates = (np.eye(2)[truth].T @ weighted)[truth] - weighted
        curved = (p * (1 - p))[:, None] * weighted
        return self._newton(
            fitted,
            (f, truth, w),
            -errors[:, None] * features,
            curved[:, :, None] * features[:, None],
            a * curved - np.outer(errors, [1, 0]),
            label_change[:, None] * classmates,
        )


class Temperature(Parametric):
    """The softmax of the logits times one number (Guo et al. 2017)."""

    def parameters_of(self, fitted: Estimator) -> Array:
        return np.array([fitted.beta_], dtype=np.float64)

    def _data(self, response: Array, targets: Array) -> list[tuple[Array, Array]]:
        return [(response, targets)]

    def _logits(self, response: Array) -> Array:
        if self.method == "predict_proba":
            return np.log(np.maximum(response, 0) + 1e-12)
        return np.hstack([-response, response]) if response.shape[1] == 1 else response

    def proba(self, response: Array, parameters: Array) -> Array:
        return softmax(parameters * self._logits(response), axis=1)

    def sensitivity(
        self, response: Array, targets: Array, weights: Array
    ) -> Sensitivity:
        z, beta, w = self._logits(response), self.parameters, weights[:, None]
        p = softmax(beta * z, axis=1)
        errors = p - np.eye(p.shape[1])[targets]
        centred = z - (p * z).sum(axis=1, keepdims=True)
        slopes = w * (errors + beta * p * centred)
        if self.method == "predict_proba":
            slopes /= np.where(response > 1e-9, response, np.inf)
        elif response.shape[1] == 1:
            slopes = np.diff(slopes)
        return self._newton(
            self.fitted[0],
            (response, targets, weights),
            (w * errors * z).sum(axis=1, keepdims=True),
            (w * p * np.square(centred)).sum(axis=1)[:, None, None],
            slopes[:, None],
        )


class Isotonic(Calibrator):
    """A non-decreasing broken line for each class."""

    @property
    def knots(self) -> list[tuple[Array, Array]]:
        """Each line's corners."""
        return [(each.X_thresholds_, each.y_thresholds_) for each in self.fitted]

    @property
    def step(self) -> float:
        """A change of the response that spans several of the line's flat stretches."""
        return float(np.mean([np.ptp(corners) for corners, _ in self.knots])) / 10 or 1

    def smoothed(self, response: Array, targets: Array, weights: Array) -> Sigmoid:
        """Fit sigmoids to the same rows."""
        data = self._data(response, targets)
        fitted = [SigmoidCalibration().fit(f, y, weights) for f, y in data]
        return Sigmoid(fitted, self.method)


def isotonic_knots(scores: Array, truth: Array, weights: Array) -> tuple[Array, Array]:
    """Fit a broken line as `IsotonicRegression` does, without its checks' cost."""
    order = np.argsort(scores)
    order = order[weights[order] > 0]
    scores, weights = scores[order], weights[order]
    starts = np.flatnonzero(np.diff(scores, prepend=-np.inf) > 1e-12)
    totals = np.add.reduceat(weights, starts)
    means = np.add.reduceat(weights * truth[order], starts) / totals
    fit = isotonic_regression(means, weights=totals)
    ends = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
    return scores[starts[ends]], fit.x[ends]
