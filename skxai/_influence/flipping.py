"""The search for a few training rows without which a prediction changes.

Yang, Jain and Wallace (EACL 2023) remove the rows of highest influence. Rows cover for
one another, so here the scores are computed again after every few removals. Newton
steps stand in for the refits where they can, and a real refit has the last word.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np

from .._models.links import per_class
from .._utils.typing import Array
from .retraining import NewtonSteps, Refit, Retrained

_NEWTON_GROWTH = 0.2
# A model without a seed of its own must flip under this many.
_SEEDS = 4


class FlipSearch:
    """Finds rows to remove for the one query of `refit`, within the two budgets."""

    def __init__(
        self, refit: Refit, max_rows: int, max_refits: int, *, is_random: bool
    ) -> None:
        self._refit, self._training = refit, refit.training
        self._max_rows, self._is_random = max_rows, is_random
        self._method = refit.model.methods[-1]
        self.n_refits, self._max_refits = 0, max_refits
        #: The predicted target, and the one without the rows that were last confirmed.
        self.target = self.new_target = int(refit.model.predict(refit.inputs)[0])

    def run(self, newton: NewtonSteps | None, *, is_unstable: bool) -> Array:
        """Return the rows in the order of their removal, or none.

        `is_unstable` says that one refit on all rows has changed the prediction.
        """
        rows = np.zeros(0, dtype=np.intp)
        if is_unstable and self._flips(rows):
            return rows
        state: Retrained = self._refit
        if newton is not None:
            rows, state = self._by_newton_steps(newton)
        if len(rows):
            if (kept := self._confirm(rows)) is None:
                return rows
            state = kept
        # Most refits go to growing the set, and the rest to trimming its last step.
        n_steps = max(1, 0.6 * self._max_refits)
        growth = min(1, (self._max_rows / max(len(rows), 1)) ** (1 / n_steps) - 1)
        while self._can_refit:
            if len(more := self._grown(state, rows, growth)) == len(rows):
                break
            if (kept := self._confirm(more)) is None:
                # A set that only just flips would not under other seeds or rounds.
                if self._is_random or self._refit.model.stopped_early:
                    return more
                return _shortest(more, len(rows), self._flips)
            rows, state = more, kept
        return rows[:0]

    @property
    def _can_refit(self) -> bool:
        return self.n_refits < self._max_refits

    def _mask(self, rows: Array) -> Array:
        mask = np.zeros(len(self._training.y), dtype=bool)
        mask[rows] = True
        return mask

    def _ranking(self, state: Retrained) -> Array:
        """Return the classes from the query's likeliest down."""
        return np.argsort(-per_class(state.respond(self._method))[0], kind="stable")

    def _grown(self, state: Retrained, rows: Array, growth: float) -> Array:
        """Add the rows that now favour the prediction most."""
        rival = next(k for k in self._ranking(state) if k != self.target)
        support = state.support(self.target, rival)
        support[rows] = 0
        size = min(ceil(growth * len(rows)) or 1, self._max_rows - len(rows))
        best = np.argsort(-support, kind="stable")[:size]
        rows = np.append(rows, best[support[best] > 0])
        return rows[self._training.keeping_classes(self._mask(rows))[rows]]

    def _by_newton_steps(self, state: NewtonSteps) -> tuple[Array, NewtonSteps]:
        rows = np.zeros(0, dtype=np.intp)
        while len(more := self._grown(state, rows, _NEWTON_GROWTH)) > len(rows):
            after = state.without(self._mask(more))
            if self._ranking(after)[0] != self.target:
                flips = partial(self._steps_flip, after)
                return _shortest(more, len(rows), flips), after
            rows, state = more, after
        return rows, state

    def _steps_flip(self, start: NewtonSteps, rows: Array) -> bool:
        return self._ranking(start.without(self._mask(rows)))[0] != self.target

    def _confirm(self, rows: Array) -> Refit | None:
        """Refit without `rows`. Return any refit that keeps the prediction."""
        for seed in range(_SEEDS if self._is_random else 1):
            if not self._can_refit:
                return self._refit
            self.n_refits += 1
            start = replace(self._refit, seed=self._refit.seed + seed)
            refit = start.without(self._mask(rows))
            if (target := int(refit.model.predict(refit.inputs)[0])) == self.target:
                return refit
        self.new_target = target
        return None

    def _flips(self, rows: Array) -> bool:
        return self._confirm(rows) is None


def _shortest(rows: Array, too_few: int, flips: Callable[[Array], bool]) -> Array:
    """Bisect for a short start of `rows` that `flips`, as they all do together."""
    while len(rows) - too_few > max(1, len(rows) // 100):
        middle = (len(rows) + too_few) // 2
        if flips(rows[:middle]):
            rows = rows[:middle]
        else:
            too_few = middle
    return rows
