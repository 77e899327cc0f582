"""Rows far from all others, which a kernel cannot tell from those a little apart.

A radial kernel is zero for both, so neither the MMD's witness nor the graph's signal
grows with the distance. These tests go by the distance itself.
"""

import numpy as np

from .._kernels import Cloud, distances_between, median_squared_distance
from .._utils.rows import spaced
from .._utils.typing import Array


def distances_from_middle(cloud: Cloud) -> Array:
    """Return each row's distance from a central one, which no outlier can shift."""
    few = cloud.take(spaced(cloud.size, 101))
    middle = np.median(few.distances(few), axis=1).argmin()
    return np.sqrt(cloud.distances(few.take([int(middle)]))[:, 0])


def is_remote(radii: Array) -> Array:
    """Mask the few rows whose distance from the middle is far beyond all the rest."""
    n_most = max(len(radii) // 200, min(5, len(radii) // 20))
    edge = np.partition(radii, -n_most - 1)[-n_most - 1]
    return np.asarray(radii > edge + max(3 * (edge - np.median(radii)), edge / 2))


def is_unrepresented(distances: Array, cloud: Cloud) -> Array:
    """Mask the rows whose distance from their nearest prototype is a gross outlier.

    It must also exceed the usual distance between two rows of `cloud`.
    """
    median, high = np.quantile(distances, [0.5, 0.9], method="lower")
    pairs = distances_between(cloud.X[spaced(cloud.size, 200)])
    usual = np.sqrt(median_squared_distance(pairs))
    return np.asarray(distances > max(high + 6 * (high - median), 1.5 * high, usual))


def farthest_first(cloud: Cloud, distances: Array, n: int) -> Array:
    """Pick up to `n` outliers of the largest `distances`, one from each group."""
    picks: list[int] = []
    is_left = np.ones(cloud.size, dtype=bool)
    while len(picks) < n and is_left.any():
        picks.append(pick := int(np.argmax(distances * is_left)))
        is_left &= np.sqrt(cloud.distances(cloud.take([pick]))[:, 0]) > distances / 2
        is_left[pick] = False
    return np.array(picks, dtype=np.intp)
