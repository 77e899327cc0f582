"""A fitted booster in terms that do not depend on its library."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..._utils.typing import Array, Rows
from .losses import Loss
from .rounds import LeafRule, Round, Tree


@dataclass
class Ensemble:
    """The trees, round by round, and how their leaves were fitted."""

    rounds: list[list[Tree]]
    loss: Loss
    rule: LeafRule
    #: The margins before the first round, one for each output.
    start: Array
    #: The chance that a tree drew a row: one number, or one for each class.
    inclusion: float | Array = 1.0
    #: What else depends on the training rows, but is held fixed like the splits.
    fixed: list[str] = field(default_factory=list)
    #: Settings that bend the leaves' values away from `rule`, and that the scores
    #: pass over. Each completes the phrase "ignoring ...".
    ignored: list[str] = field(default_factory=list)
    #: Whether the training rows went down the trees as they do in a prediction.
    routes_as_trained: bool = True
    #: If not, some trees, each with groups of leaves that still got the same rows.
    leaf_groups: list[tuple[Tree, Array]] = field(default_factory=list)
    #: The rounds whose stored values `rule` should reproduce.
    provable: slice = field(default_factory=lambda: slice(None))

    def labels(self, targets: Array) -> Array:
        """Return targets as the loss takes them, in the shape (outputs, rows)."""
        if len(self.start) == 1:
            return targets[None].astype(float)
        return (np.arange(len(self.start))[:, None] == targets).astype(float)

    def set_rates(self, rates: Sequence[float]) -> None:
        """Give each round a learning rate."""
        for trees, rate in zip(self.rounds, rates, strict=True):
            for tree in trees:
                tree.rate = rate

    def add(self, margins: Array, trees: Sequence[Tree], leaves: Array) -> None:
        """Add a round's values to (outputs, rows) `margins`, in place."""
        for tree in trees:
            margins[tree.output] += tree.values.take(leaves[tree.position])

    def margins(self, start: Array, leaves: Array) -> Array:
        """Return the (outputs, rows) margins after the last round."""
        margins = start.copy()
        for trees in self.rounds:
            self.add(margins, trees, leaves)
        return margins


@dataclass
class History:
    """The training rows on their way through a booster."""

    ensemble: Ensemble
    #: (trees, rows).
    leaves: Array
    #: The margins before the first round and after the last, and the labels. All are
    #: (outputs, rows).
    start: Array
    end: Array
    y: Array
    #: Each row's whole weight, times its chance of being drawn.
    weights: Array

    def round(self, trees: Sequence[Tree], margins: Array) -> Round:
        """Return what these trees met, given the margins before them."""
        leaves = {
            position: self.leaves[position].astype(np.intp)
            for position in {tree.position for tree in trees}
        }
        own = [leaves[tree.position] for tree in trees]
        return Round(trees, own, margins, self.y, self.weights)

    def forwards(self) -> Iterator[tuple[list[Tree], Array]]:
        """Yield each round's trees and the margins before it, which change in place."""
        margins = self.start.copy()
        for trees in self.ensemble.rounds:
            yield trees, margins
            self.ensemble.add(margins, trees, self.leaves)

    def backwards(self) -> Iterator[Round]:
        """Yield the rounds from the last, by taking their values off the margins."""
        margins = self.end.copy()
        for trees in reversed(self.ensemble.rounds):
            round_ = self.round(trees, margins)
            for tree, leaves in zip(trees, round_.leaves, strict=True):
                margins[tree.output] -= tree.values.take(leaves)
            yield round_


@dataclass
class BoostedTrees:
    """A booster, with its training run rebuilt."""

    history: History
    #: The (outputs, rows) derivatives of the intercept, unless no row moves it.
    intercept: Array | None
    doubt: str
    #: Gives rows' (outputs, rows) margins before the first round, and their leaves.
    run: Callable[[Rows], tuple[Array, Array]]
