"""Scores from moving a model's outputs, and evaluating it there."""

from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from .._models import Model
from .._models.capabilities import ClosedForm
from .._models.links import as_predictions, log_odds, per_class
from .._models.training import Training
from .._utils.blocks import runs
from .._utils.rows import n_rows, take
from .._utils.typing import Array, Rows
from .engine import Engine

# The outputs of a block of queries without each row should stay in the cache.
_BLOCK_CELLS = 2**20
_TINY = 1e-300


def effects_by_block(
    engine: Engine, inputs: Rows, shape: tuple[int, int]
) -> Iterator[tuple[slice, Array]]:
    """Yield `all_effects` for runs of queries, given the counts of outputs and rows."""
    for run in runs(n_rows(inputs), 4 * _BLOCK_CELLS // (shape[0] * shape[1])):
        yield run, engine.all_effects(take(inputs, run), shape[0])


class OutputEngine(Engine):
    """A score is the explained quantity at the outputs, minus that without the row.

    Nothing after the outputs is linearised, so a link may be any function.
    """

    def __init__(self, model: Model, training: Training, target: str) -> None:
        self._model, self._training, self._on_loss = model, training, target == "loss"
        self._method = model.methods[-1]
        self._n_outputs = self.outputs(take(training.inputs, slice(1))).shape[1]
        cells = self._n_outputs * len(training.targets)
        self.query_bytes = 64 * cells
        self.max_queries = int(np.clip(_BLOCK_CELLS // cells, 1, 512))

        quantity, loss = "log-odds", "loss"
        if not model.is_classifier:
            quantity, loss = "prediction", "squared error"
        elif model.has_only_decisions:
            quantity, loss = "decision value", "softmax loss"
        elif self.reaches_certainty:
            quantity, loss = "probability", "squared error"
        self._quantity = quantity
        self.units = ", ".join(
            [f"change in {loss if self._on_loss else quantity}", *self.caveats]
        )

    def _logits(self, outputs: Array) -> Array:
        response = self.respond(outputs, self._method)
        if self._method == "decision_function":
            return per_class(response)
        return np.log(np.maximum(response, _TINY))

    def predictions(self, outputs: Array) -> Array:
        return as_predictions(self.respond(outputs, self._method), self._method)

    def _explained(self, outputs: Array, targets: Array, *, on_loss: bool) -> Array:
        """Return the explained quantity, or minus the loss."""
        own = np.arange(len(targets)), targets
        if self._quantity == "prediction":
            values = self.respond(outputs, self._method)[:, 0]
            return -np.square(values - targets) if on_loss else values
        if self._quantity == "probability":
            values = self.respond(outputs, self._method)[own]
            return -np.square(1 - values) if on_loss else values
        logits = self._logits(outputs)
        if on_loss:
            return -np.logaddexp(0, -log_odds(logits, targets))
        is_decision = self._quantity == "decision value" and logits.shape[1] > 2
        return logits[own] if is_decision else log_odds(logits, targets)

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        if targets is None:
            targets = self._model.predict(inputs)
        outputs = self.outputs(inputs)
        effects = self.all_effects(inputs, self._n_outputs)
        moved = (outputs.T[:, :, None] - effects).reshape(self._n_outputs, -1).T
        before = self._explained(outputs, targets, on_loss=self._on_loss)
        after = self._explained(
            moved, targets.repeat(effects.shape[2]), on_loss=self._on_loss
        )
        scores = before[:, None] - after.reshape(len(targets), -1)
        return targets, iter([scores * effects.any(axis=0)])

    def paired_scores(self, inputs: Rows, targets: Array, rows: Array) -> Array:
        outputs, effects = self.outputs(inputs), self.paired_effects(inputs, rows)
        before, after = (
            self._explained(each, targets, on_loss=self._on_loss)
            for each in (outputs, outputs - effects)
        )
        return (before - after) * effects.any(axis=1)

    def self_influence(self) -> Array:
        inputs, targets = self._training.inputs, self._training.targets
        return self.paired_scores(inputs, targets, np.arange(len(targets)))

    def mislabel_scores(self) -> Array:
        on_loss = not self._model.is_classifier
        return -self._explained(
            self.left_out(), self._training.targets, on_loss=on_loss
        )


class ClosedFormEngine(OutputEngine):
    """For a classifier whose logits without a row are known exactly."""

    forgets_labels = True

    def __init__(
        self, model: Model, training: Training, target: str, removals: ClosedForm
    ) -> None:
        self._removals, self.doubt = removals, removals.doubt
        super().__init__(model, training, target)

    def outputs(self, inputs: Rows) -> Array:
        return self._removals.logits(inputs)

    def _logits(self, outputs: Array) -> Array:
        return outputs

    def predictions(self, outputs: Array) -> Array:
        return outputs

    def respond(self, outputs: Array, method: str) -> Array:
        return softmax(outputs, axis=1)

    def effects(self, inputs: Rows, output: int) -> Array:
        return self._removals.effects(inputs, output, None)

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        each = [self._removals.effects(inputs, k, own) for k, own in enumerate(pooling)]
        return np.sum(each, axis=0)

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        return self._removals.paired_effects(inputs, rows)

    def left_out(self) -> Array:
        inputs, rows = self._training.inputs, np.arange(len(self._training.targets))
        return self.outputs(inputs) - self.paired_effects(inputs, rows)
