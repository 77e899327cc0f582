"""A two-sample permutation test on several families of features at once.

Each family gives one statistic from the features' sums over the new rows. The test
takes the largest, in standard deviations of each (as in Biggs, Schrab and Gretton,
2023). Rows swap sides only within a stratum. That is as exact as a free shuffle, holds
fixed whatever the strata were sorted by, and needs the features of few rows at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ..._utils.typing import Array

#: Maps positions of rows to a (rows, features) array for each family.
Families = Callable[[Array], list[Array]]

_BLOCK_ROWS = 1024
# Scores that differ by less are ties, summed in another order.
_ROUNDING = 0.01


class Sums(NamedTuple):
    """One family's features, centred within strata and summed over the new rows."""

    #: (1 + permutations, features). The first is of the rows as they are.
    totals: Array
    #: Each feature's variance over all permutations.
    variances: Array

    def plus(self, other: "Sums") -> "Sums":
        """Add the sums over other strata."""
        return Sums(self.totals + other.totals, self.variances + other.variances)

    def norms(self) -> Array:
        """Return the sums' lengths. Of kernel features, a multiple of the MMD."""
        return np.linalg.norm(self.totals, axis=1)

    def deviations(self) -> Array:
        """Standardise sums of indicators, so that a rare one needs several rows."""
        return self.totals / np.sqrt(self.variances + 1)


def strata(order: Array, size: int) -> list[Array]:
    """Cut rows, in this order, into runs of about `size`."""
    return np.array_split(order, max(len(order) // size, 1)) if len(order) else []


def cells(points: Array, rows: Array, size: int) -> list[Array]:
    """Halve `rows` along their widest axis, as a k-d tree does, down to `size`."""
    if len(rows) <= size:
        return strata(rows, size)
    axis = points[rows[:: len(rows) // 256 + 1]].var(axis=0).argmax()
    halves = np.array_split(rows[np.argsort(points[rows, axis], kind="stable")], 2)
    return [cell for half in halves for cell in cells(points, half, size)]


class Draws:
    """How many times to shuffle or redraw, and the generator that does it."""

    def __init__(self, count: int, seed: int, verbose: bool = False) -> None:
        self.count, self.rng, self._verbose = (
            count,
            np.random.default_rng(seed),
            verbose,
        )

    def sums(
        self, families: Families, groups: list[Array], is_new: Array, title: str = ""
    ) -> list[Sums]:
        """Sum each family over the new rows, and with `is_new` shuffled in `groups`."""
        blocks = list(_blocks(groups))
        shown = tqdm(blocks, desc=title, unit="block") if self._verbose else blocks
        return reduce(
            lambda a, b: list(map(Sums.plus, a, b)),
            (self._block_sums(families, block, is_new) for block in shown),
        )

    def _block_sums(
        self, families: Families, groups: list[Array], is_new: Array
    ) -> list[Sums]:
        rows, sizes = np.concatenate(groups), np.array([len(g) for g in groups])
        starts = np.cumsum(sizes) - sizes
        sides = np.tile(is_new[rows].astype(np.float32), (1 + self.count, 1))
        for shuffled in np.split(sides[1:], starts[1:], axis=1):
            self.rng.permuted(shuffled, axis=1, out=shuffled)
        shares = np.add.reduceat(sides[0], starts) / sizes
        weights = shares * (1 - shares) * sizes / np.maximum(sizes - 1, 1)
        weights, found = np.repeat(weights, sizes).astype(np.float32), []
        for features in families(rows):
            centred = features.astype(np.float32)
            for part in np.split(centred, starts[1:]):
                part -= part.mean(axis=0)
            totals, variances = sides @ centred, weights @ np.square(centred)
            found.append(Sums(totals.astype(float), variances.astype(float)))
        return found

    def squared_distance(
        self, families: Families, groups: list[Array], is_new: Array
    ) -> float:
        """Estimate, unbiased, the squared distance of the sides' mean features."""
        sums = self.sums(families, groups, is_new)
        excess = sum(each.norms()[0] ** 2 - each.variances.sum() for each in sums)
        weight = sum(len(group) * is_new[group].var() for group in groups)
        return float(excess / weight**2) if weight else 0.0


def _blocks(groups: Iterable[Array]) -> Iterator[list[Array]]:
    block: list[Array] = []
    for group in groups:
        block.append(group)
        if sum(map(len, block)) >= _BLOCK_ROWS:
            yield block
            block = []
    if block:
        yield block


def standardised(statistics: Iterable[Array]) -> Array:
    """Return (families, 1 + draws) statistics in units of each family's spread."""
    values = np.array(list(statistics))
    # The floor keeps rounding from passing for a spread, where all draws tie.
    spread = values.std(axis=1, keepdims=True) + 1e-3
    return (values - values.mean(axis=1, keepdims=True)) / spread


def pvalue(scores: Array, shared: float = 0) -> float:
    """Return the share of draws whose largest score reaches that of the data.

    Every batch that a user tests meets the same reference rows, whose own sampling
    error makes up the share `shared` of the variance. An unlucky reference would raise
    the alarm batch after batch, so the data must lead by that much more.
    """
    largest = scores.max(axis=0)
    return float(np.mean(largest >= largest[0] - shared - _ROUNDING))
