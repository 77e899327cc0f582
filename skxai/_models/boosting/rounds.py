"""A booster's trees, and the linear model of how a round's leaves follow its rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Array
from .losses import Loss


@dataclass
class Tree:
    """What a library stored of one tree. Arrays have an entry for each leaf."""

    #: The row of a (trees, rows) array of leaf numbers that belongs to this tree.
    position: int
    #: The margin that it adds to.
    output: int
    #: What it adds, which includes the learning rate.
    values: Array
    rate: float
    #: The L2 penalty. It is infinite for a leaf that the library sets to 0.
    l2: float | Array = 0.0
    #: Its rows' number, their summed weights and their summed curvatures, if stored.
    counts: Array | None = None
    weights: Array | None = None
    curvatures: Array | None = None


class Round(NamedTuple):
    """The trees grown from the same margins, and the training rows that they met."""

    trees: Sequence[Tree]
    #: For each tree, the rows' leaves.
    leaves: Sequence[Array]
    #: Both (outputs, rows).
    margins: Array
    y: Array
    weights: Array

    def total(self, tree: int, values: Array) -> Array:
        """Sum one value for each row over the leaves of a tree."""
        return np.bincount(self.leaves[tree], values, len(self.trees[tree].values))


class TreeStep(NamedTuple):
    """One tree's leaf values before the learning rate, and their derivatives.

    The derivative of a leaf's value by the log of a row's weight is
    ``scale[leaf] * by_weight[row]``, and likewise by the row's margin.
    """

    values: Array
    scale: Array
    by_weight: Array
    by_margin: Array
    #: Each leaf's summed curvature, where the library keeps one.
    curvatures: Array | None = None


@dataclass
class Step:
    """A move of all the leaves of a round, linearised."""

    trees: list[TreeStep]
    #: Pairs (left, right) that tie the outputs together. Each adds
    #: ``left[j] * right[t]`` to the `by_margin` of tree t for margin j.
    couplings: list[tuple[Array, Sequence[Array]]] = field(default_factory=list)
    #: (leaves, trees, trees) inverse Hessians, where a leaf's outputs are solved
    #: together. They multiply the vector of the trees' derivatives.
    inverses: Array | None = None


class LeafRule(ABC):
    """How a library turns the rows in a leaf into its value."""

    #: What the derivatives hold fixed or smooth over, beside the splits.
    caveat = ""
    #: How closely the library's arithmetic follows the rule, relative to the values.
    tolerance = 1e-4

    @abstractmethod
    def steps(self, loss: Loss, round_: Round) -> list[Step]:
        """Return the steps that sum to a round's values, each from the last's end."""


def reciprocal(values: Array) -> Array:
    """Return 1 / values, but 0 for a leaf without rows or curvature."""
    return 1 / np.where(values > 1e-150, values, np.inf)
