"""Influence in gradient boosting, with the splits held fixed."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from .._models import Model
from .._models.boosting.ensemble import BoostedTrees
from .._models.boosting.losses import Loss, Softmax, SquaredError
from .._models.links import log_odds, log_odds_gradient, normalised, per_class
from .._models.training import Training
from .._utils.blocks import runs, tiles
from .._utils.typing import Array, Rows
from .backward import backward_pass, own_effects
from .engine import Engine, Measure

# A pass holds a number for each output, row and query. More would leave the cache.
_PASS_CELLS = 2**21
# Self-influence is exact while it updates at most this many, which takes half a minute.
_EXACT_DIAGONAL_CELLS = 4e10
# Refits move the splits too, and so move a margin about this many times as far.
_REFIT_FACTOR = 2.5


def _deviance(loss: Loss, predictions: Array, targets: Array) -> Array:
    return loss.deviance(loss.link(predictions.T), targets[None])


class BoostingEngine(Engine):
    """Scores a row by the derivative of the query's output by the row's log weight."""

    def __init__(
        self,
        model: Model,
        training: Training,
        target: str,
        booster: BoostedTrees,
        damping: float = 0,
    ) -> None:
        self._model, self._booster, self._on_loss = model, booster, target == "loss"
        self._targets, self.doubt = training.targets, booster.doubt
        self._history = history = booster.history
        self._ensemble = ensemble = history.ensemble
        self._pass = partial(backward_pass, booster, damping=damping)
        self._pass_width = int(np.clip(_PASS_CELLS // history.y.size, 16, 128))
        self.query_bytes = 16 * (history.y.size + len(history.weights))
        self.max_queries = self._pass_width

        self.caveats = (
            f"with the {' and '.join(['splits', *ensemble.fixed])} held fixed",
            *filter(None, [ensemble.rule.caveat]),
            *(f"ignoring {setting}" for setting in ensemble.ignored),
            *["under damping"] * bool(damping),
        )
        quantity = "log-odds" if model.is_classifier else "prediction"
        self.units = ", ".join(
            [f"change in {'loss' if self._on_loss else quantity}", *self.caveats]
        )

        if not (model.is_classifier or isinstance(ensemble.loss, SquaredError)):
            deviance = partial(_deviance, ensemble.loss)
            self.own_loss = Measure(f"{model.name} loss", deviance)

    def _directions(self, margins: Array, targets: Array) -> Array:
        """Return the (outputs, rows) slopes of the explained value in the margins."""
        loss, y = self._ensemble.loss, self._ensemble.labels(targets)
        if self._on_loss:
            return -loss.derivatives(margins, y).gradient
        if not self._model.is_classifier:
            return loss.prediction_slope(margins)
        if len(y) == 1:
            return loss.log_odds_scale * (2 * y - 1)
        if isinstance(loss, Softmax):
            return log_odds_gradient(margins.T, targets).T
        # One model for each class, whose probabilities are then scaled to sum to 1.
        slopes = loss.log_odds_scale * loss.predict(-margins)
        return slopes * log_odds_gradient(self._logits(margins), targets).T

    def _logits(self, margins: Array) -> Array:
        """Return (rows, classes) values whose softmax gives the probabilities."""
        loss = self._ensemble.loss
        log_odds = loss.log_odds_scale * margins.T
        if len(margins) == 1 or isinstance(loss, Softmax):
            return per_class(log_odds)
        return -np.logaddexp(0, -log_odds)

    def _each(self, leaves: Array, directions: Array) -> Array:
        """Return the (queries, rows) effects on the margins, along `directions`."""
        effects = np.empty((leaves.shape[1], len(self._targets)))
        for run in runs(len(effects), self._pass_width):
            seeds = directions[:, run, None] * np.eye(run.stop - run.start)
            effects[run] = self._pass(leaves[:, run], seeds).T
        return effects

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        if targets is None:
            targets = self._model.predict(inputs)
        start, leaves = self._booster.run(inputs)
        margins = self._ensemble.margins(start, leaves)
        effects = self._each(leaves, self._directions(margins, targets))
        return targets, (effects[:, tile] for tile in tiles(*effects.shape[::-1]))

    def self_influence(self) -> Array:
        history, rows = self._history, np.arange(len(self._targets))
        directions = self._directions(history.end, self._targets)
        return self._paired(history.leaves, directions, rows)

    def paired_scores(self, inputs: Rows, targets: Array, rows: Array) -> Array:
        start, leaves = self._booster.run(inputs)
        margins = self._ensemble.margins(start, leaves)
        return self._paired(leaves, self._directions(margins, targets), rows)

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        leaves, units = self._booster.run(inputs)[1], np.eye(len(self._ensemble.start))
        directions = (np.outer(unit, np.ones(len(rows))) for unit in units)
        return np.column_stack([self._paired(leaves, d, rows) for d in directions])

    def _paired(self, leaves: Array, directions: Array, rows: Array) -> Array:
        """Return the effect on each query of its own one of `rows`, as in `_each`."""
        history, n = self._history, len(rows)

        def exact(pairs: Array) -> Array:
            effects = self._each(leaves[:, pairs], directions[:, pairs])
            return effects[np.arange(len(pairs)), rows[pairs]]

        if n * history.y.size * len(self._ensemble.rounds) <= _EXACT_DIAGONAL_CELLS:
            return np.hstack(
                [exact(np.arange(n)[run]) for run in runs(n, self._pass_width)]
            )
        direct = np.zeros(n)
        rounds = zip(self._ensemble.rounds, own_effects(self._booster), strict=True)
        for trees, effects in rounds:
            for tree in trees:
                is_shared = leaves[tree.position] == history.leaves[tree.position, rows]
                direct += (
                    is_shared * directions[tree.output] * effects[tree.output, rows]
                )
        # The other rows undo much the same share of every row's direct effect.
        # The sample favours the large effects, as a sum of them would.
        order = np.argsort(abs(direct))
        totals = abs(direct[order]).cumsum()
        sample = order[totals.searchsorted(totals[-1] * np.linspace(0.02, 0.98, 32))]
        found = exact(sample) @ np.sign(direct[sample])
        return direct * found / (abs(direct[sample]).sum() or 1)

    def outputs(self, inputs: Rows) -> Array:
        return self._ensemble.margins(*self._booster.run(inputs)).T

    def respond(self, outputs: Array, method: str) -> Array:
        if method == "decision_function":
            return outputs
        predictions = self._ensemble.loss.predict(outputs.T).T
        return normalised(predictions) if method == "predict_proba" else predictions

    def effects(self, inputs: Rows, output: int) -> Array:
        chosen = np.eye(len(self._ensemble.start))[output]
        _, leaves = self._booster.run(inputs)
        return self._each(leaves, np.outer(chosen, np.ones(leaves.shape[1])))

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        _, leaves = self._booster.run(inputs)
        seeds = pooling.transpose(0, 2, 1)
        return np.vstack(
            [
                self._pass(leaves, seeds[..., run].astype(float, "C")).T
                for run in runs(seeds.shape[2], self._pass_width)
            ]
        )

    def left_out(self) -> Array:
        return (self._history.end - sum(own_effects(self._booster))).T

    def mislabel_scores(self) -> Array:
        # Late rounds fit a wrong label through its own splits, which are held fixed.
        # So the last margins are averaged with those of all the rounds before.
        history, own = self._history, np.zeros_like(self._history.end)
        total = np.zeros_like(own)
        rounds = zip(history.forwards(), own_effects(self._booster), strict=True)
        for (_, margins), effects in rounds:
            total += margins - _REFIT_FACTOR * own
            own += effects
        mean = total / len(self._ensemble.rounds)
        margins = (history.end - _REFIT_FACTOR * own + mean) / 2
        if self._model.is_classifier:
            return -log_odds(self._logits(margins), self._targets)
        return self._ensemble.loss.deviance(margins, history.y)
