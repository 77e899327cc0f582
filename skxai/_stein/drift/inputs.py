"""The test of whether two sets of rows come from one distribution."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from ..._utils.blocks import runs
from ..._utils.typing import Array
from .permutation import Draws, standardised, strata
from .reading import Features
from .space import LANDMARKS, Nystroem, Space

_SPACE_ROWS, _BLOCK_ROWS = 2000, 2048
# Gammas, times the median squared distance.
_BANDWIDTHS = 0.5, 2.0, 8.0
# An indicator counts towards a row's score from this many standard errors.
_CLEAR_SHIFT = 4


class Pool(NamedTuple):
    """Reference rows, then new ones."""

    features: Features
    is_new: Array
    hashes: Array
    #: The model's probabilities, if it has seen neither side.
    proba: Array | None


class InputsTest:
    """Compares the two sides of the `rows` of a pool, column by column and by the MMD.

    Units, thresholds and kernels are learned from both sides mixed, so they favour
    neither.
    """

    def __init__(
        self, pool: Pool, rows: Array, fit: Callable[[Features], Space], draws: Draws
    ) -> None:
        self._pool, order = pool, draws.rng.permutation(rows)
        self.space = fit(pool.features.take(order[:_SPACE_ROWS]))
        landmarks = self.space.points(pool.features.take(order[:LANDMARKS]))
        self._kernels = Nystroem(landmarks, _BANDWIDTHS)
        groups = strata(order, _BLOCK_ROWS)
        self._sums = draws.sums(self._families, groups, pool.is_new, "inputs")
        shifts = np.abs(self._sums[0].deviations())
        #: For each of the space's indicators, its shift in standard errors.
        self.shifts = shifts[0]
        #: The (families, draws) statistics.
        self.scores = standardised(
            [shifts.max(axis=1, initial=0), *(each.norms() for each in self._sums[1:])]
        )

    def _families(self, rows: Array) -> list[Array]:
        block = self._pool.features.take(rows)
        found = [self.space.indicators(block), *self._kernels(self.space.points(block))]
        if self._pool.proba is None:
            return found
        proba = self._pool.proba[rows]
        return [*found, proba, entr(proba).sum(axis=1, keepdims=True)]

    def witness(self) -> Array:
        """Score the new rows in the direction in which the strongest family moved."""
        sums, best = self._sums, int(self.scores[:, 0].argmax())
        directions = [each.totals[0] for each in sums]
        is_clear = self.shifts >= min(_CLEAR_SHIFT, self.shifts.max(initial=0))
        directions[0] = is_clear * directions[0] / (sums[0].variances + 1)
        rows = np.flatnonzero(self._pool.is_new)
        blocks = (self._families(rows[run]) for run in runs(len(rows), _BLOCK_ROWS))
        both = np.hstack([[f[i] @ directions[i] for i in (best, 1)] for f in blocks])
        # Many rows tie on indicators, so the widest kernel has a small say.
        scores = [1, 0.1] / np.maximum(both.std(axis=1), 1e-12) @ both
        return (scores - scores.mean()) / (scores.std() or 1)
