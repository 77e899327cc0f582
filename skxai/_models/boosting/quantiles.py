"""Leaves that take a quantile of their rows' residuals.

A sample quantile is a step function of the weights, so its derivative is 0 almost
everywhere. These rules use its influence function instead: the quantile τ moves by
(τ - [the row lies below it]) / (n f), with f the residuals' density at the quantile.
A logistic kernel smooths the bracket and estimates f.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ..._utils.typing import Array
from .losses import Loss
from .rounds import LeafRule, Round, Step, TreeStep, reciprocal


@dataclass
class Quantile(LeafRule):
    """A leaf holds a quantile of its residuals."""

    quantile: float
    #: How many rows from the exact quantile the library's definition may lie.
    reach: float = 1
    caveat = "each quantile smoothed"

    def steps(self, loss: Loss, round_: Round) -> list[Step]:
        trees = []
        for t, tree in enumerate(round_.trees):
            residuals = round_.y[tree.output] - round_.margins[tree.output]
            low, high = _brackets(round_, t, residuals, self.quantile, self.reach)
            values = np.clip(tree.values / tree.rate, low, high)
            trees.append(_smoothed(round_, t, residuals, values))
        return [Step(trees)]


@dataclass
class HuberMean(LeafRule):
    """Friedman's (2001) step from the median: the mean deviation, clipped at δ.

    δ is a quantile of the sizes of all the residuals, and is held fixed.
    """

    quantile: float
    caveat = "each median smoothed"

    def steps(self, loss: Loss, round_: Round) -> list[Step]:
        (leaves,), (residuals,) = round_.leaves, round_.y - round_.margins
        weights = round_.weights
        level = np.array([[self.quantile]])
        delta = quantiles(0 * leaves, abs(residuals), weights, level).item()
        low, high = _brackets(round_, 0, residuals, 0.5, 0)
        inverse = reciprocal(round_.total(0, weights))

        def deviations(centres: Array) -> Array:
            return np.clip(residuals - centres[leaves], -delta, delta)

        def values(centres: Array) -> Array:
            return centres + inverse * round_.total(0, weights * deviations(centres))

        middle = np.full((1, len(inverse)), 0.5)
        (medians,) = quantiles(leaves, residuals, weights, middle)
        median = _smoothed(round_, 0, residuals, medians)
        inside = weights * (abs(residuals - medians[leaves]) < delta)
        # Only through the clipped rows does the value follow the median.
        follows = (median.scale * (1 - inverse * round_.total(0, inside)))[leaves]
        centred = deviations(medians) - (values(medians) - medians)[leaves]
        stored = round_.trees[0].values / round_.trees[0].rate
        tree = TreeStep(
            np.clip(stored, values(low), values(high)),
            np.ones(len(inverse)),
            follows * median.by_weight + inverse[leaves] * weights * centred,
            follows * median.by_margin - inverse[leaves] * inside,
        )
        return [Step([tree])]


def quantiles(leaves: Array, values: Array, weights: Array, levels: Array) -> Array:
    """Return weighted quantiles of each leaf's values at (k, leaves) `levels`."""
    order = np.flatnonzero(weights > 0)
    order = order[np.argsort(values[order])]
    order = order[np.argsort(leaves[order].astype(np.uint32), kind="stable")]
    counts = np.bincount(leaves[order], minlength=levels.shape[1])
    stops = np.cumsum(counts)
    starts, cumulative = stops - counts, np.r_[0, np.cumsum(weights[order])]
    wanted = cumulative[starts] + levels * (cumulative[stops] - cumulative[starts])
    found = np.clip(np.searchsorted(cumulative[1:], wanted), starts, stops - 1)
    return np.where(counts > 0, values[order[found]], 0)


def _brackets(
    round_: Round, tree: int, residuals: Array, quantile: float, reach: float
) -> Array:
    """Return each leaf's residuals `reach` rows below and above its quantile."""
    leaves, weights = round_.leaves[tree], round_.weights
    heaviest = np.zeros(len(round_.trees[tree].values))
    np.maximum.at(heaviest, leaves, weights)
    margin = (reach + 0.01) * heaviest * reciprocal(round_.total(tree, weights))
    return quantiles(leaves, residuals, weights, quantile + np.array([-margin, margin]))


def _smoothed(round_: Round, tree: int, residuals: Array, values: Array) -> TreeStep:
    """Linearise a quantile of the residuals that takes these values."""
    leaves, weights = round_.leaves[tree], round_.weights
    offsets = residuals - values[leaves]
    sizes = abs(offsets)
    untied = sizes[(weights > 0) & (sizes > 1e-6 * sizes.mean())]
    typical = np.median(untied) if len(untied) else 1.0
    inverse = reciprocal(round_.total(tree, weights))
    # Outliers must not widen the kernel, as they do not move the quantile.
    spread = inverse * round_.total(tree, weights * np.minimum(sizes, 5 * typical))
    counts = np.maximum(round_.total(tree, weights > 0), 1)
    # Silverman's rule, restated for a mean deviation and a logistic kernel.
    widths = 0.6 * np.maximum(spread, 1e-6 * typical) * counts**-0.2
    # Among ties the rule is narrow, but the kernel must reach a row to see a density.
    nearest = np.full(len(widths), np.inf)
    np.minimum.at(nearest, leaves[weights > 0], sizes[weights > 0])
    width = np.maximum(widths, np.nan_to_num(nearest, posinf=0))[leaves]
    above = expit(offsets / width)
    density = weights * above * (1 - above) / width
    above -= (inverse * round_.total(tree, weights * above))[leaves]
    scale = reciprocal(round_.total(tree, density))
    return TreeStep(values, scale, weights * above, -density)
