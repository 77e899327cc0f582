"""Prototypes as cluster medoids, then swapped for neighbours that serve better."""

import numpy as np
from sklearn.cluster import KMeans

from .._kernels import Cloud
from .._utils.typing import Array

_PASSES, _CANDIDATES = 3, 48
# A swap is judged on the rows of about this many cells around it, and at least these.
_CELLS_IN_REACH, _MIN_REACH = 40, 1000
# The vote among prototypes is sharper than the kernel, and no one row counts too much.
_SHARPNESS, _FLOOR = 4, 0.1


def center_distances(
    cloud: Cloud, weights: Array, n: int, seed: int, n_init: int = 1
) -> Array:
    """Return (n, rows) squared distances from the centres of k-means."""
    if n == cloud.size:
        return cloud.distances(cloud)
    kmeans = KMeans(n, n_init=n_init, max_iter=30, random_state=seed)
    return Cloud.of(
        kmeans.fit(cloud.X, sample_weight=weights).cluster_centers_
    ).distances(cloud)


def cheapest(costs: Array) -> Array:
    """Give each row of `costs` its cheapest column that no earlier row has taken."""
    picks = np.empty(len(costs), dtype=np.intp)
    for i, row in enumerate(costs):
        picks[i] = row.argmin()
        costs[:, picks[i]] = np.inf
    return picks


def _allot(cloud: Cloud, weights: Array, groups: Array, n: int) -> Array:
    """Share out `n` prototypes: one for each class, and more by its size and spread."""
    sizes, mass = np.bincount(groups), np.bincount(groups, weights)
    claims = np.zeros(len(sizes))
    for group in np.flatnonzero(sizes):
        rows = np.flatnonzero(groups == group)
        center = cloud.X[rows].T @ weights[rows] / mass[group]
        variance = max(
            weights[rows] @ cloud.norms[rows] / mass[group] - center @ center, 1e-30
        )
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


def summarise(
    cloud: Cloud, weights: Array, groups: Array, n: int, gamma: float, seed: int
) -> Array:
    """Return `n` rows that cover the data and, given classes, tell them apart."""
    picks = []
    for group, count in enumerate(_allot(cloud, weights, groups, n)):
        if count:
            rows = np.flatnonzero(groups == group)
            costs = center_distances(cloud.take(rows), weights[rows], count, seed)
            picks.append(rows[cheapest(costs)])
    return _swap(cloud, weights, groups, np.concatenate(picks), gamma)


def _swap(
    cloud: Cloud, weights: Array, groups: Array, picks: Array, gamma: float
) -> Array:
    """Replace each prototype in turn by the best of the rows near it, until none is.

    Only the rows around a prototype are weighed, as the others hardly notice.
    """
    has_classes = len(np.unique(groups[picks])) > 1
    distances = cloud.take(picks).distances(cloud)
    reach = min(cloud.size, max(_MIN_REACH, _CELLS_IN_REACH * cloud.size // len(picks)))
    for _ in range(_PASSES):
        before = picks.copy()
        for slot, pick in enumerate(before):
            near = np.argpartition(distances[slot], reach - 1)[:reach]
            near = near[np.argsort(distances[slot, near], kind="stable")]
            same = groups[near] == groups[pick]
            free = near[same & ~np.isin(near, picks)]
            candidates = np.append(pick, free[:_CANDIDATES])
            offered = cloud.take(candidates).distances(cloud.take(near))
            others = distances[:, near]
            others[slot] = np.inf
            if has_classes:
                # A row that vouched for itself would favour the misclassified.
                offered[candidates[:, None] == near] = np.inf
                gains = _accuracy(
                    offered, others, same, groups[picks, None] == groups[near], gamma
                )
            else:
                gains = np.exp(-gamma * np.minimum(offered, others.min(axis=0)))
            picks[slot] = candidates[np.argmax(gains @ weights[near])]
            if picks[slot] != pick:
                distances[slot] = cloud.take([picks[slot]]).distances(cloud)[0]
        if np.array_equal(picks, before):
            break
    return picks


def _accuracy(
    offered: Array, others: Array, same: Array, right: Array, gamma: float
) -> Array:
    """Return the log of each row's chance that a soft nearest prototype is right."""
    nearest = others.min(axis=0)
    votes = np.exp(_SHARPNESS * gamma * (nearest - others))
    new = np.exp(np.minimum(_SHARPNESS * gamma * (nearest - offered), 50))
    p = ((votes * right).sum(axis=0) + new * same) / (votes.sum(axis=0) + new)
    return np.log(p + _FLOOR)
