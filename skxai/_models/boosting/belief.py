"""A belief about how a booster was trained, and the reason why it is wrong."""

from typing import TYPE_CHECKING, Self

import numpy as np

from ..._utils.typing import Array, Rows
from ..leaf_doubts import Mismatch
from .ensemble import History
from .intercepts import reproduces
from .proof import Evidence, Proof, are_whole
from .rounds import Tree

if TYPE_CHECKING:
    from .base import BoosterModel


class Belief:
    """That a booster was trained on some rows, with some labels and weights."""

    def __init__(
        self,
        model: "BoosterModel",
        inputs: Rows,
        targets: Array,
        weights: Array,
        trained: Array | None,
        leaves: Array | None = None,
    ) -> None:
        """Take `trained` as a mask, or as None if the held-out rows are unknown."""
        self._model, self._inputs, self._targets = model, inputs, targets
        self._weights, self._trained = weights, trained
        ensemble = model.read(targets, weights)
        if not ensemble.rounds:
            raise model.refusal("no trees", "Train it for at least one round.")
        start = model.start(ensemble, inputs)
        leaves = model.leaves(ensemble, inputs) if leaves is None else leaves

        unknown = np.full(len(targets), 1 - model.held_out_share())
        kept = unknown if trained is None else trained.astype(float)
        chance = np.asarray(ensemble.inclusion)
        self._inclusion = kept * (chance[targets] if chance.ndim else chance)
        self._is_weighted = (weights[kept > 0] != 1).any()
        self.history = History(
            ensemble,
            leaves,
            start,
            ensemble.margins(start, leaves),
            ensemble.labels(targets),
            model.row_weights(targets, weights) * self._inclusion,
        )
        self._counted = model.counted(weights)
        self._proof = Proof(self.history, self._counted, self._inclusion)

        candidates = model.intercepts(self.history, targets, weights * kept)
        found = [each for each in candidates if reproduces(each, ensemble.start)]
        found.sort(key=lambda each: abs(each.values - ensemble.start).max())
        if trained is None:
            found = candidates
        self.intercept = found[0].by_weight if found else None
        self._intercept_fits = bool(found or not candidates)

    def _other(self, weights: Array, trained: Array | None) -> Self:
        rows = self._model, self._inputs, self._targets
        return type(self)(*rows, weights, trained, self.history.leaves)

    def mismatch(self) -> Mismatch | None:
        """Return the likeliest reason why the leaves contradict this, if they do."""
        evidence = self._proof.evidence()
        if (
            not evidence.agrees
            and evidence.is_exact
            and self._fits_other_rates(evidence)
        ):
            return None
        # Leaves that are reproduced exactly outweigh an intercept of unknown origin.
        fits = evidence.agrees and (self._intercept_fits or evidence.is_exact)
        if self._is_weighted and (not fits or self._looks_unweighted()):
            plain = self._other(np.ones(len(self._weights)), self._trained)
            if plain.mismatch() is None:
                return Mismatch.SPURIOUS_WEIGHTS
        if fits:
            return None
        trained = self._trained
        if evidence.counts is False and trained is not None and not trained.all():
            # The split goes by position, and by label if it is stratified.
            weights = np.where(trained, self._weights, self._weights[trained].mean())
            return self._other(weights, None).mismatch() or Mismatch.ORDER
        return self._diagnose(evidence)

    def _fits_other_rates(self, evidence: Evidence) -> bool:
        """Try, and keep if they fit, learning rates that change from round to round.

        A model that was trained further remembers only the last of its rates.
        """
        ensemble = self.history.ensemble
        if False in (evidence.counts, evidence.weights) or len(ensemble.rounds) < 3:
            return False
        declared = [trees[0].rate for trees in ensemble.rounds]
        ensemble.set_rates([self._best_rate(*each) for each in self.history.forwards()])
        if self._proof.evidence().agrees and self._intercept_fits:
            return True
        ensemble.set_rates(declared)
        return False

    def _best_rate(self, trees: list[Tree], margins: Array) -> float:
        ensemble = self.history.ensemble
        steps = ensemble.rule.steps(ensemble.loss, self.history.round(trees, margins))
        values = np.sum([step.trees[0].values for step in steps], axis=0)
        ratios = trees[0].values[values != 0] / values[values != 0]
        rate = np.median(ratios) if len(ratios) else 0
        return float(rate) if rate > 0 else trees[0].rate

    def _looks_unweighted(self) -> bool:
        """Tell whether the stored weights are too regular to come from the given."""
        if self._model.had_weights() is False:
            return True
        stored = self._proof.stored_weights()
        counts = self.history.ensemble.rounds[0][0].counts
        if stored is None or np.count_nonzero(stored) < 2:
            return False
        if counts is None:
            return are_whole(stored) and not are_whole(self._weights)
        means = stored[counts > 0] / counts[counts > 0]
        given = self.history.weights[self._counted * self._inclusion > 0]
        return bool(
            np.ptp(means) < 1e-6 * means[0] and np.ptp(given) > 1e-3 * given.max()
        )

    def _looks_weighted(self) -> bool:
        """Tell whether the leaves show weights that the model's settings do not."""
        stored, ones = self._proof.stored_weights(), np.ones(len(self._targets))
        counts = self.history.ensemble.rounds[0][0].counts
        own = self._model.row_weights(self._targets, ones)
        if stored is None or np.ptp(own):
            return bool(self._model.had_weights())
        if counts is None:
            return not are_whole(stored / own[0])
        means = stored[counts > 0] / counts[counts > 0]
        return bool(np.ptp(means) > 1e-3 * means[0])

    def _diagnose(self, evidence: Evidence) -> Mismatch:
        model = self._model
        if evidence.counts is False:
            counts_zeros = model.counted(np.zeros(1)).all()
            if counts_zeros or not (self._is_weighted or self._looks_weighted()):
                return Mismatch.ROWS
            return Mismatch.ROWS_OR_WEIGHTS
        knows_rows = evidence.counts or evidence.weights
        if not self._proof.beats_chance():
            return Mismatch.LABELS if knows_rows else Mismatch.ROWS_OR_LABELS
        if not self._is_weighted and not evidence.weights and self._looks_weighted():
            return Mismatch.MISSING_WEIGHTS
        if evidence.weights is False:
            return Mismatch.WEIGHTS if knows_rows else Mismatch.ROWS_OR_WEIGHTS
        if evidence.values and self._intercept_fits:
            return Mismatch.LATER_ROUNDS
        if not evidence.values and self._proof.is_sampled:
            return Mismatch.ROWS_OR_LABELS
        knows_weights = evidence.weights or model.had_weights() is False
        if evidence.values or not knows_weights:
            return Mismatch.LABELS_OR_WEIGHTS
        return Mismatch.LABELS_OR_OFFSETS if model.takes_offsets else Mismatch.LABELS
