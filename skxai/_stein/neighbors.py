"""What a training row's neighbours say of its label, whatever the model says."""

import numpy as np

from .._kernels import Cloud
from .._utils.blocks import runs
from .._utils.typing import Array

_NEIGHBORS, _BLOCK_ROWS = 10, 128
# Neighbours are sought among a sample of the rows, which is smaller for more seekers.
_MIN_ROWS, _MAX_ROWS, _MAX_PAIRS = 2000, 20_000, 10**8


def neighbor_votes(points: Cloud, targets: Array, rows: Array, n_classes: int) -> Array:
    """Return the classes' shares among the nearest others of each of `rows`.

    The `points` end in their one-hot `targets`, which are left out of the distance.
    """
    size = np.clip(_MAX_PAIRS // max(len(rows), 1), _MIN_ROWS, _MAX_ROWS)
    # Shuffled, so that ties do not go to whichever class the data is sorted by.
    pool = np.random.default_rng(0).permutation(points.size)[:size]
    others, k = points.take(pool), min(_NEIGHBORS, len(pool) - 1)
    votes = np.zeros((len(rows), n_classes))
    for run in runs(len(rows) if k else 0, _BLOCK_ROWS):
        block = rows[run]
        distances = points.take(block).distances(others)
        distances -= 2 * (targets[block, None] != targets[pool])
        distances[block[:, None] == pool] = np.inf
        nearest = targets[pool[np.argpartition(distances, k - 1)[:, :k]]]
        np.add.at(votes[run], (np.arange(len(block))[:, None], nearest), 1 / k)
    return votes


def break_ties(scores: Array, points: Cloud, targets: Array, n_classes: int) -> Array:
    """Raise equal `scores` by the neighbours' dissent, short of the next score."""
    values, codes, counts = np.unique(scores, return_inverse=True, return_counts=True)
    tied = np.flatnonzero(counts[codes] > 1)
    votes = neighbor_votes(points, targets, tied, n_classes)
    room = np.diff(values, append=values[-1] + 1e-3)[codes[tied]]
    scores = scores.copy()
    scores[tied] += room / 2 * (1 - votes[np.arange(len(tied)), targets[tied]])
    return scores
