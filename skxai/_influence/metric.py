"""A weighted sum over validation rows, and each training row's effect on it."""

from dataclasses import dataclass

import numpy as np

from .._models import Model
from .._models.links import log_odds, per_class
from .._utils.typing import Array, Rows
from .engine import Engine, Measure

# As in scikit-learn's log_loss.
_LEAST_PROBABILITY = np.finfo(np.float64).eps


def _own(columns: Array, targets: Array) -> Array:
    return columns[np.arange(len(targets)), targets]


def _squared_error(predictions: Array, targets: Array) -> Array:
    return np.square(predictions[:, 0] - targets)


def _log_loss(proba: Array, targets: Array) -> Array:
    return -np.log(np.maximum(_own(proba, targets), _LEAST_PROBABILITY))


def _brier(proba: Array, targets: Array) -> Array:
    return (np.square(proba).sum(axis=1) + 1) / 2 - _own(proba, targets)


def _softmax_loss(decisions: Array, targets: Array) -> Array:
    return np.logaddexp(0, -log_odds(per_class(decisions), targets))


def _prediction(predictions: Array, targets: Array) -> Array:
    return predictions[:, 0]


def _decision(decisions: Array, targets: Array) -> Array:
    is_binary = decisions.shape[1] == 1
    return (
        decisions[:, 0] * (2 * targets - 1) if is_binary else _own(decisions, targets)
    )


def choose_measure(model: Model, engine: Engine, metric: str) -> Measure:
    """Return what `metric` stands for with this model."""
    method = model.methods[-1]
    if metric == "prediction":
        return {
            "predict": Measure("prediction", _prediction),
            "decision_function": Measure("decision value", _decision),
            "predict_proba": Measure("probability", _own),
        }[method]
    if method == "predict_proba":
        if engine.reaches_certainty:  # where the log loss is infinite
            return Measure("Brier score", _brier)
        return Measure("log loss", _log_loss)
    if method == "predict":
        return engine.own_loss or Measure("squared error", _squared_error)
    return engine.own_loss or Measure("softmax loss", _softmax_loss)


@dataclass(frozen=True)
class Metric:
    """``weights @ measure(responses, targets)``, over the validation rows."""

    measure: Measure
    #: The estimator's method whose responses are measured.
    method: str
    targets: Array
    weights: Array
    is_loss: bool

    @property
    def name(self) -> str:
        """What is measured on each row."""
        return self.measure.name

    def value(self, responses: Array) -> float:
        """Return the metric."""
        return float(self.weights @ self.measure.function(responses, self.targets))

    def gains(self, responses: Array) -> Array:
        """Return each validation row's term, with the sign that makes higher better."""
        terms = self.weights * self.measure.function(responses, self.targets)
        return -terms if self.is_loss else terms

    def effects(self, engine: Engine, inputs: Rows, folds: Array) -> Array:
        """Return each training row's effect on the gains in each of some masks."""
        outputs = engine.outputs(inputs).astype(np.float64)
        slopes = np.empty(outputs.shape[::-1])
        # Central differences carry the slopes back through any link or wrapper.
        for k, column in enumerate(outputs.T):
            centre, size = column.copy(), _step_size(column)
            ends = []
            for sign in 1, -1:
                column[:] = centre + sign * size
                ends.append(self.gains(engine.respond(outputs, self.method)))
            column[:] = centre
            slopes[k] = (ends[0] - ends[1]) / (2 * size)
        effects = engine.pooled_effects(inputs, slopes[:, None] * folds)
        # A slope is too crude for these, so the metric is evaluated without them.
        now = self.gains(engine.respond(outputs, self.method))
        for row, move in engine.largest_moves(inputs):
            without = self.gains(engine.respond(outputs + move, self.method))
            effects[:, row] = folds @ (now - without)
        return effects


def _step_size(values: Array) -> float:
    largest = np.abs(values).max()
    if np.ptp(values) > 1e-12 * largest:
        return float(1e-6 * np.ptp(values) + 1e-10 * largest)
    return float(1e-6 * (largest + 1e-3))
