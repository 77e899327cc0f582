"""Checking a belief about a booster's training against what its leaves stored.

Three things are compared: the number of rows in each leaf, their summed weight or
curvature, and the leaf's value. Where each tree drew its own rows, which no library
records, they must agree within the noise of that draw.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy.stats import rankdata

from ..._utils.rows import spaced
from ..._utils.typing import Array
from .ensemble import History
from .rounds import Round, reciprocal

# The libraries keep gradients in single precision, whose errors stay well below this.
_ROUNDING = 1e-4
# LightGBM bundles sparse columns that hardly overlap, which misroutes a few rows.
_MISROUTED = 1e-3
# The share of the first gradients below which the rows count as fitted.
_FITTED = 0.02
# The noise of a draw is averaged over this many trees.
_N_SAMPLED = 12


@dataclass
class Evidence:
    """Which stored statistics a belief reproduces. None is one that is not stored."""

    counts: bool | None
    weights: bool | None
    values: bool
    later_values: bool = True
    #: Whether the values were compared exactly.
    is_exact: bool = False

    @property
    def agrees(self) -> bool:
        """Whether nothing contradicts the belief."""
        return False not in (self.counts, self.weights, self.values, self.later_values)


class Proof:
    """Compares the stored leaves with those that a history implies.

    A row adds `counted` to its leaf's count if it is drawn, which has the chance
    `inclusion`.
    """

    def __init__(self, history: History, counted: Array, inclusion: Array) -> None:
        self._history, self._ensemble = history, history.ensemble
        self._counted, self._inclusion = counted, inclusion
        self.is_sampled = bool((inclusion % 1).any())
        self._first = history.round(self._ensemble.rounds[0][:1], history.start)

    def evidence(self) -> Evidence:
        """Make every comparison that the model allows."""
        ensemble = self._ensemble
        if not ensemble.routes_as_trained:
            return Evidence(None, self._groups_agree(), self.beats_chance())
        totals = self._counts_agree(), self._weights_agree()
        if ensemble.ignored or not ensemble.rounds[ensemble.provable]:
            return Evidence(*totals, self.beats_chance())
        if self.is_sampled:
            return Evidence(*totals, self._values_are_close() and self.beats_chance(2))
        return Evidence(*totals, *self._values_agree(), is_exact=True)

    def beats_chance(self, deviations: float = 3) -> bool:
        """Tell whether the trees fit the labels better than shuffled ones."""
        return self._lowers_loss() or self._correlates(deviations)

    def _lowers_loss(self) -> bool:
        """Tell whether the margins beat their mean, as even a weak fit's should."""
        history, loss = self._history, self._ensemble.loss
        mean = np.average(history.end, axis=1, weights=history.weights)[:, None]
        # Only the share of the fit that came from drawn rows can be relied on.
        margins = mean + self._inclusion.max() * (history.end - mean)
        change = loss(margins, history.y) - loss(mean, history.y)
        return bool((change @ history.weights).sum() < 0)

    def _correlates(self, deviations: float) -> bool:
        history = self._history
        rows = np.flatnonzero(history.weights)
        rows = rows[spaced(len(rows), 20_000)]
        # Ranks, so that a few outliers cannot hide the fit.
        added, y = (
            rankdata(part[:, rows], axis=1) - (len(rows) + 1) / 2
            for part in (history.end - history.start, history.y)
        )
        variance = ((added @ added.T) * (y @ y.T)).sum() / max(len(rows) - 1, 1)
        return len(rows) < 30 or bool((added * y).sum() >= deviations * variance**0.5)

    def stored_weights(self) -> Array | None:
        """Return the first tree's leaf weights, from its curvatures if need be."""
        (tree,) = self._first.trees
        if tree.curvatures is None:
            return tree.weights
        curvatures = self._curvatures(self._first)
        return None if np.ptp(curvatures) else tree.curvatures / curvatures[0]

    def _curvatures(self, round_: Round) -> Array:
        """Return the rows' unweighted curvatures for a round of one tree."""
        if getattr(self._ensemble.rule, "unit_curvature", False):
            return np.ones(len(round_.weights))
        derivatives = self._ensemble.loss.derivatives(round_.margins, round_.y)
        return derivatives.curvature[round_.trees[0].output]

    def _early_trees(self) -> Iterator[Round]:
        """Yield the trees whose totals are compared, each as a round of its own."""
        rounds = (
            self._history.round([tree], margins)
            for trees, margins in self._history.forwards()
            for tree in trees
        )
        return islice(rounds, _N_SAMPLED if self.is_sampled else 1)

    def _groups_agree(self) -> bool | None:
        history, agreements = self._history, []
        for tree, groups in self._ensemble.leaf_groups:
            stored = np.bincount(groups, tree.weights)
            own = groups[history.leaves[tree.position]]
            error = abs(stored - np.bincount(own, history.weights, len(stored))).sum()
            agreements.append(error <= 1e-6 * stored.sum())
        return all(agreements) if agreements else None

    def _counts_agree(self) -> bool | None:
        moments = [
            self._moments(round_, counts, self._counted)
            for round_ in self._early_trees()
            if (counts := round_.trees[0].counts) is not None
        ]
        return self._totals_agree(moments, _MISROUTED) if moments else None

    def _weights_agree(self) -> bool | None:
        (tree,), stored = self._first.trees, self.stored_weights()
        weights = self._history.weights * reciprocal(self._inclusion)
        if tree.counts is not None:
            if tree.curvatures is None:
                return None if stored is None else self._means_agree(stored, weights)
            terms = weights * self._curvatures(self._first)
            return self._means_agree(tree.curvatures, terms)
        if stored is not None and are_whole(weights) and not are_whole(stored):
            return False
        if tree.weights is not None:
            return self._totals_agree(
                [self._moments(self._first, tree.weights, weights)]
            )
        moments = [
            self._moments(round_, totals, weights * self._curvatures(round_))
            for round_ in self._early_trees()
            if (totals := round_.trees[0].curvatures) is not None
        ]
        return self._totals_agree(moments) if moments else None

    def _moments(self, round_: Round, stored: Array, terms: Array) -> Array:
        """Stack leaves' stored sums of `terms` on their mean, bound and variance."""
        chance = self._inclusion
        mean, bound = (round_.total(0, terms * each) for each in (chance, chance > 0))
        variance = round_.total(0, terms**2 * chance * (1 - chance))
        # A row more or less is never significant, however unlikely its draw.
        variance += (bound > 0) * terms.max() ** 2 / 8
        return np.array([stored, mean, bound, variance])

    def _totals_agree(self, moments: list[Array], slack: float = 0) -> bool:
        stored, mean, bound, variance = np.hstack(moments)
        errors, allowed = stored - mean, (slack + _ROUNDING) * stored.sum()
        if not self.is_sampled:
            return bool(abs(errors).sum() <= allowed)
        # Where the draw depends on the label, the splits seek out its noise.
        bias = 2 + 10 * np.ptp(self._inclusion[self._inclusion > 0])
        limit = bias * np.count_nonzero(variance) + 30 * len(moments) ** 0.5 + 10
        return bool(
            np.maximum(stored - bound, 0).sum() <= allowed
            # Several trees may share a draw, so their errors need not average out.
            and errors.sum() ** 2 <= 30 * len(moments) * variance.sum()
            and errors**2 @ reciprocal(variance) <= limit
        )

    def _means_agree(self, stored: Array, terms: Array) -> bool:
        """Compare the first tree's sums of `terms`, given its leaves' stored counts."""
        first, chance = self._first, self._inclusion * self._counted
        (tree,), (leaves,) = first.trees, first.leaves
        counts = first.total(0, chance)
        means = first.total(0, chance * terms) * reciprocal(counts)
        expected = tree.counts * means
        if tree.curvatures is not None:
            # Other labels give another intercept, which scales every curvature alike.
            is_scalable = not self.is_sampled and not np.ptp(terms[chance > 0])
            expected *= stored.sum() / expected.sum() if is_scalable else 1
        errors, noise = stored - expected, 0.0
        if self.is_sampled or (counts != tree.counts).any():
            noise = (chance * (1 - chance)) @ (terms - means[leaves]) ** 2
            noise += np.ptp(terms[chance > 0]) ** 2
        return bool(
            abs(errors).sum() <= _ROUNDING * stored.sum()
            or errors @ errors <= 25 * noise
        )

    def _values_agree(self) -> tuple[bool, bool]:
        """Tell whether the first round's values are reproduced, and later ones'."""
        n_rounds = len(self._ensemble.rounds[self._ensemble.provable])
        (_, first_errors, _), *later = self._compare(spaced(n_rounds, 3))
        return not first_errors.any(), all(
            weights @ (errors != 0) <= 0.9 * weights.sum()
            for weights, errors, _ in later
        )

    def _values_are_close(self) -> bool:
        """Tell whether the first rounds' values lie within the noise of their draws."""
        weights, errors, variances = np.hstack(list(self._compare(slice(5))))
        missed = 1 - self._inclusion[self._inclusion > 0]
        # The splits were chosen where a draw stood out, which inflates its noise. With
        # few rows left out, that noise also has a long tail.
        limit = (4 + 20 * missed.max()) * (1 + 15 / missed.sum())
        is_close = weights @ errors**2 <= limit * (weights @ variances)
        # So has that of a leaf around an outlier, which alone is no evidence.
        is_rare = weights @ (errors**2 > limit * variances) <= 0.1 * weights.sum()
        return bool(is_close or is_rare)

    def _compare(self, choice: slice | Array) -> Iterator[Array]:
        """Yield some provable rounds' leaf weights, errors and sampling variances."""
        history, ensemble = self._history, self._ensemble
        numbers = np.arange(len(ensemble.rounds))[ensemble.provable][choice]
        rounds = islice(history.forwards(), numbers[-1] + 1)
        least = _FITTED * self._gradient_size(history.start)
        for number, (trees, margins) in enumerate(rounds):
            if number not in numbers:
                continue
            # Once the rows are all but fitted, the leaves hold mostly rounding.
            if number == numbers[0] or self._gradient_size(margins) >= least:
                yield self._errors(history.round(trees, margins), is_late=number > 0)

    def _gradient_size(self, margins: Array) -> float:
        gradients = self._ensemble.loss.derivatives(margins, self._history.y).gradient
        return (abs(gradients) @ self._history.weights).sum()

    def _errors(self, round_: Round, *, is_late: bool) -> Array:
        ensemble, chance = self._ensemble, self._inclusion
        steps, columns = ensemble.rule.steps(ensemble.loss, round_), []
        for t, tree in enumerate(round_.trees):
            stored, step = tree.values / tree.rate, steps[0].trees[t]
            errors = abs(stored - sum(each.trees[t].values for each in steps))
            # Rounding builds up over the rounds.
            tolerance = ensemble.rule.tolerance * (100 if is_late else 1)
            errors -= tolerance * abs(stored).max()
            errors -= 1e-6 * abs(round_.margins).mean() / tree.rate
            if tree.counts is not None and not self.is_sampled:
                errors *= tree.counts == round_.total(t, chance * self._counted)
            terms = (1 - chance) * reciprocal(chance) * step.by_weight**2
            variances = step.scale**2 * round_.total(t, terms)
            columns.append([round_.total(t, round_.weights), errors.clip(0), variances])
        return np.hstack(columns)


def are_whole(values: Array) -> bool:
    """Tell whether these are integers, up to single precision."""
    return bool((abs(values - values.round()) <= 1e-4 + 2e-6 * values).all())
