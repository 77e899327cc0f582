"""Prototypes as cluster medoids, then swapped for neighbours that serve better."""

from collections import deque

import numpy as np
from sklearn.cluster import KMeans

from .._kernels import Cloud
from .._utils.blocks import Buffers
from .._utils.parallel import with_progress
from .._utils.rows import dense
from .._utils.typing import Array
from .duplicates import Candidates
from .outliers import distances_from_middle

# The vote among prototypes is this many times sharper than the kernel.
_SHARPNESS = 5
# A row's stake in a prototype fades this many times slower than its vote, since the
# prototype may come closer.
_LEEWAY = 1.25


def _first_best(gains: Array) -> int:
    """Return the argmax, with ties settled by position and not by rounding error.

    The two rows of a cluster, for one, are equally far from its centre.
    """
    best = gains.max()
    return int(np.argmax(gains >= best - 1e-9 * abs(best)))


def _seeds(cloud: Cloud, weights: Array, n: int, seed: int) -> list[int]:
    """Run greedy k-means++. scikit-learn's takes several times as long in float32."""
    rng, picks = np.random.default_rng(seed), []
    nearest, chances = np.full(cloud.size, np.inf), weights
    for _ in range(n):
        cumulative = np.cumsum(chances)
        trials = np.searchsorted(cumulative, rng.random(8) * cumulative[-1])
        offered = np.minimum(cloud.take(trials).distances(cloud), nearest)
        best = _first_best(-np.einsum("ij,j->i", offered, weights))
        picks.append(trials[best])
        nearest, chances = offered[best], offered[best] * weights
    return picks


def center_distances(cloud: Cloud, weights: Array, n: int, seed: int) -> Array:
    """Return (n, rows) squared distances from the centres of k-means."""
    if n == cloud.size:
        return cloud.distances(cloud)
    kmeans = KMeans(
        n, init=dense(cloud.X[_seeds(cloud, weights, n, seed)]), max_iter=15
    )
    return Cloud.of(
        kmeans.fit(cloud.X, sample_weight=weights).cluster_centers_
    ).distances(cloud)


def cheapest(costs: Array) -> Array:
    """Give each row of `costs` its cheapest column that no earlier row has taken."""
    picks = np.empty(len(costs), dtype=np.intp)
    for i, row in enumerate(costs):
        picks[i] = _first_best(-row)
        costs[:, picks[i]] = np.inf
    return picks


def _allot(pool: Candidates, n: int) -> Array:
    """Share out `n` prototypes: one for each class, and more by its size and spread."""
    cloud, weights, groups = pool.cloud, pool.weights, pool.groups
    sizes, mass = np.bincount(groups), np.bincount(groups, weights)
    claims = np.zeros(len(sizes))
    for group in np.flatnonzero(sizes):
        rows = np.flatnonzero(groups == group)
        # A few far rows would otherwise win their class every prototype.
        radii = distances_from_middle(cloud.take(rows))
        rows = rows[radii <= 10 * np.quantile(radii, 0.9)]
        shares = weights[rows] / weights[rows].sum()
        center = cloud.X[rows].T @ shares
        variance = max(shares @ cloud.norms[rows] - center @ center, 1e-30)
        claims[group] = mass[group] * variance
    counts = np.zeros(len(sizes), dtype=np.intp)
    for _ in range(n):
        waiting = (counts == 0) & (sizes > 0)
        priority = (
            mass * waiting
            if waiting.any()
            else claims / (counts + 0.5) * (counts < sizes)
        )
        counts[priority.argmax()] += 1
    return counts


def summarise(pool: Candidates, n: int, gamma: float, seed: int, verbose: int) -> Array:
    """Return `n` rows that cover the data and, given classes, tell them apart."""
    picks = []
    for group, count in enumerate(
        with_progress(_allot(pool, n).tolist(), "k-means", verbose)
    ):
        if count:
            rows = np.flatnonzero(pool.groups == group)
            members = pool.take(rows)
            costs = center_distances(members.cloud, members.weights, count, seed)
            picks.append(rows[cheapest(costs)])
    return _swap(pool, np.concatenate(picks), gamma, verbose)


class _Coverage:
    """The kernel between each row and its nearest prototype."""

    candidates, cells_in_reach, passes = 48, 12, 2

    def __init__(self, distances: Array, gamma: float) -> None:
        self.distances, self._gamma = distances, gamma
        self._two_nearest = np.full((2, distances.shape[1]), np.inf)
        self._refresh(slice(None))

    def _refresh(self, rows: slice | Array) -> None:
        distances = self.distances[:, rows].copy()
        own = np.arange(distances.shape[1])
        for nearest in self._two_nearest:
            slots = distances.argmin(axis=0)
            nearest[rows] = distances[slots, own]
            distances[slots, own] = np.inf

    def indifference(self, slot: int) -> Array:
        """Rank the rows, from the one with the most at stake if `slot` moves."""
        return self.distances[slot]

    def gains(self, slot: int, rows: Array, offered: Array) -> Array:
        """Return each row's worth with `slot` at the `offered` distances from it.

        They are overwritten.
        """
        first, second = self._two_nearest[:, rows].astype(offered.dtype)
        others = np.where(self.distances[slot, rows] <= first, second, first)
        np.minimum(offered, others, out=offered)
        return np.exp(np.multiply(offered, -self._gamma, out=offered), out=offered)

    def move(self, slot: int, distances: Array) -> None:
        """Put a new prototype, at these distances from the rows, in `slot`."""
        changed = np.minimum(self.distances[slot], distances) <= self._two_nearest[1]
        self.distances[slot] = distances
        self._refresh(np.flatnonzero(changed))


class _Accuracy:
    """Each row's chance p that a soft nearest prototype is right, as log(1 + p)."""

    candidates, cells_in_reach, passes = 64, 20, 3

    def __init__(
        self, distances: Array, gamma: float, slot_groups: Array, groups: Array
    ) -> None:
        self.distances, self._gamma = distances, gamma
        self._slot_groups, self._groups = slot_groups, groups
        self._offset, self._buffers = distances.min(axis=0), Buffers()
        self._right, self._all = np.zeros((2, len(groups)))
        for slot in range(len(distances)):
            self._count(slot, 1)

    def _votes(
        self, distances: Array, rows: slice | Array, out: Array | None = None
    ) -> Array:
        votes = np.subtract(self._offset[rows], distances, out=out)
        votes *= _SHARPNESS * self._gamma
        return np.exp(votes.clip(-25, 10, out=votes), out=votes)

    def _count(self, slot: int, sign: int) -> None:
        votes = sign * self._votes(self.distances[slot], slice(None))
        self._all += votes
        self._right += votes * (self._groups == self._slot_groups[slot])

    def _without(self, slot: int, rows: slice | Array) -> tuple[Array, Array, Array]:
        """Mask the rows in the class of `slot`, and sum others' right and all votes."""
        same = self._groups[rows] == self._slot_groups[slot]
        own = self._votes(self.distances[slot, rows], rows)
        right, total = self._right[rows] - own * same, self._all[rows] - own
        return same, np.maximum(right, 0), np.maximum(total, 1e-30)

    def indifference(self, slot: int) -> Array:
        # A row cares if it is near enough to heed `slot`, and others vote otherwise.
        same, right, total = self._without(slot, slice(None))
        lead = _SHARPNESS * self._gamma * (self.distances[slot] - self._offset)
        remoteness = np.maximum(lead + np.log(total), 0) / _LEEWAY
        return remoteness - np.log(np.abs(same - right / total) + 1e-9)

    def gains(self, slot: int, rows: Array, offered: Array) -> Array:
        same, right, total = (
            x.astype(offered.dtype) for x in self._without(slot, rows)
        )
        new = self._votes(offered, rows, out=offered)
        share = np.multiply(new, same, out=self._buffers("share", new.shape, new.dtype))
        share += right
        new += total
        share /= new
        return np.log1p(share, out=share)

    def move(self, slot: int, distances: Array) -> None:
        self._count(slot, -1)
        self.distances[slot] = distances
        self._count(slot, 1)


def _lowest(values: Array, n: int) -> Array:
    """Return the positions of the `n` lowest values, in order."""
    found = (
        np.argpartition(values, n)[:n] if n < len(values) else np.arange(len(values))
    )
    return found[np.argsort(values[found], kind="stable")]


def _swap(pool: Candidates, picks: Array, gamma: float, verbose: int) -> Array:
    """Replace each prototype in turn by the best of the rows near it.

    Only the rows with the most at stake are weighed, as the others hardly notice.
    """
    cloud, weights, groups = pool.cloud, pool.weights, pool.groups
    distances = cloud.take(picks).distances(cloud)
    has_classes = len(np.unique(groups[picks])) > 1
    worth = (
        _Accuracy(distances, gamma, groups[picks], groups)
        if has_classes
        else _Coverage(distances, gamma)
    )
    reach = int(
        min(cloud.size, worth.cells_in_reach * max(25, cloud.size // len(picks)))
    )
    matmul = Buffers().matmul("offered")
    is_free = ~np.isin(np.arange(cloud.size), picks)
    members = {group: np.flatnonzero(groups == group) for group in set(groups[picks])}
    # After the full passes, only the prototypes that are still moving get another turn.
    turns = deque(np.tile(np.arange(len(picks)), worth.passes))
    for _ in with_progress(range((worth.passes + 1) * len(picks)), "swaps", verbose):
        if not turns:
            break
        slot = turns.popleft()
        pick = picks[slot]
        near = np.argpartition(worth.indifference(slot), reach - 1)[:reach]
        peers = members[groups[pick]]
        peers = peers[is_free[peers]]
        candidates = np.append(
            pick, peers[_lowest(distances[slot, peers], worth.candidates)]
        )
        offered = cloud.take(candidates).distances(cloud.take(near), matmul)
        if has_classes:
            # A row that vouched for itself would favour the misclassified.
            offered[(candidates[:, None] == near) & ~pool.is_repeated[near]] = np.inf
        best = candidates[_first_best(worth.gains(slot, near, offered) @ weights[near])]
        if best != pick:
            if slot not in turns:
                turns.append(slot)
            picks[slot], is_free[[pick, best]] = best, [True, False]
            worth.move(slot, cloud.take([best]).distances(cloud)[0])
    return picks
