"""Which rows are worth dropping, judged by validation rows that did not choose them.

About half of all rows have a negative effect on any validation loss, mostly by chance.
So each half of the validation rows ranks the candidates, the model is retrained without
more and more of the worst, and the other half says what that gained.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._utils.parallel import map_blocks
from .._utils.typing import Array
from .metric import Metric
from .retraining import Refit, Retrained, TrainingSet

# The halves' gains rise and fall together, so this is only about two true errors.
_STANDARD_ERRORS = 3
_FEWEST_ROWS = 30
_GROWTH = 1.6
# Small sets may gain too little to show, and losing most rows is no cleaning.
_LEAST_SHARE, _MAX_SHARE = 0.1, 0.5
_PATIENCE = 2


def halves(weights: Array, seed: int) -> Array:
    """Split the validation rows at random into two masks, with the weighted in both."""
    order = np.random.default_rng(seed).permutation(len(weights))
    order = order[np.argsort(weights[order] == 0, kind="stable")]
    first = np.zeros(len(weights), dtype=bool)
    first[order[::2]] = True
    return np.array([first, ~first])


@dataclass
class Drops:
    """The gain on each validation row from dropping *candidates*: rows, or groups."""

    training: TrainingSet
    retrained: Retrained
    metric: Metric
    #: The candidate that each training row belongs to.
    members: Array
    #: The two `halves`.
    folds: Array

    def _mask(self, candidates: Array) -> Array:
        return self.training.keeping_classes(np.isin(self.members, candidates))

    def _gains(self, candidates: Array) -> Array:
        model = self.retrained.without(self._mask(candidates))
        return self.metric.gains(model.respond(self.metric.method))

    @cached_property
    def _baseline(self) -> Array:
        model = self.retrained.baseline(len(self.members))
        return self.metric.gains(model.respond(self.metric.method))

    def group_effects(self, n_jobs: int | None, verbose: int) -> Array:
        """Return the (folds, candidates) effects, by retraining without each."""
        baseline = self.folds @ self._baseline
        gains = map_blocks(
            self._fold_gains,
            np.arange(self.members.max() + 1),
            size=1,
            n_jobs=n_jobs,
            prefer="processes" if isinstance(self.retrained, Refit) else "threads",
            progress="groups" if verbose else None,
        )
        return (baseline - np.array(list(gains))).T

    def _fold_gains(self, candidates: Array) -> Array:
        return self.folds @ self._gains(candidates)

    def harmful(self, scores: Array) -> Array:
        """Return the rows to drop, worst first, given (folds, candidates) effects."""
        try:
            size = self._best_size(scores)
        except ValueError as error:
            # The scores hold without refits, and so must a result that is being saved.
            warnings.warn(f"No row can be shown to be harmful. {error}", stacklevel=3)
            size = 0
        worst = _negative(scores.sum(axis=0))[:size]
        rows = np.flatnonzero(self._mask(worst))
        return rows[np.argsort(scores.sum(axis=0)[self.members[rows]], kind="stable")]

    def _best_size(self, scores: Array) -> int:
        rankings, counts = list(map(_negative, scores)), self.metric.weights > 0
        if (n := counts.sum()) < _FEWEST_ROWS:
            raise ValueError(f"That takes {_FEWEST_ROWS} validation rows, not {n}.")
        # The error is itself uncertain, as a few rows carry most of a loss.
        threshold = _STANDARD_ERRORS * np.sqrt(1 + 2 * _FEWEST_ROWS / n)
        best, best_gain, highest, misses = 0, 0.0, -np.inf, 0
        for size in _sizes(scores.shape[1], max(map(len, rankings))):
            gains = -self._baseline
            for ranking, other in zip(rankings, self.folds[::-1], strict=True):
                gains[other] += self._gains(ranking[:size])[other]
            gain, error = gains.sum(), gains[counts].std() * np.sqrt(counts.sum())
            if gain > threshold * error and gain > best_gain * 1.02:
                best, best_gain = size, gain
            misses = misses + 1 if gain < highest - error / 2 or gain < -error else 0
            highest = max(highest, gain)
            if misses >= _PATIENCE and size > _LEAST_SHARE * scores.shape[1]:
                break
        return best


def _negative(scores: Array) -> Array:
    return np.argsort(scores, kind="stable")[: np.count_nonzero(scores < 0)]


def _sizes(n_candidates: int, n_harmful: int) -> Iterator[int]:
    size = max(1, n_candidates // 500)
    while size <= min(n_harmful, _MAX_SHARE * n_candidates):
        yield size
        size = max(size + 1, round(size * _GROWTH))
