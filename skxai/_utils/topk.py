"""The largest entries of each row of a matrix that arrives in column tiles."""

import numpy as np

from .blocks import Buffers, runs
from .typing import Array

# Up to this many passes of a vectorised argmax are faster than a sort.
_MAX_PASSES = 64
_CELLS = 2**18


def check_finite(scores: Array) -> Array:
    """Return `scores`, unless one is NaN or infinite and so has no rank."""
    if not np.isfinite(scores).all():
        raise ValueError(
            "Some scores are not finite: the model's outputs or gradients overflow or "
            "are undefined near these rows. Scale the data, or let a net return logits."
        )
    return scores


class TopK:
    """Keep each row's `k` largest scores. Ties go to the earlier column."""

    def __init__(self, n_rows: int, k: int, buffers: Buffers | None = None) -> None:
        self.scores = np.full((n_rows, k), -np.inf)
        self.indices = np.zeros((n_rows, k), dtype=np.intp)
        self._n_seen, self._buffers = 0, buffers or Buffers()

    def update(self, tile: Array) -> None:
        """Take in the next columns."""
        # After the first few tiles, most rows have nothing to gain from one.
        rows = np.flatnonzero(check_finite(tile.max(axis=1)) > self.scores[:, -1])
        for run in runs(len(rows), _CELLS // tile.shape[1]):
            self._merge(tile, rows[run])
        self._n_seen += tile.shape[1]

    def _merge(self, tile: Array, rows: Array) -> None:
        k = self.scores.shape[1]
        copy = self._buffers("rows", (len(rows), tile.shape[1]), tile.dtype)
        tile.take(rows, axis=0, out=copy, mode="wrap")  # "raise" would buffer it
        columns = _largest(copy, min(k, tile.shape[1]))
        scores = np.hstack([self.scores[rows], tile[rows[:, None], columns]])
        indices = np.hstack([self.indices[rows], columns + self._n_seen])
        best = _largest(scores.copy(), k)
        self.scores[rows] = np.take_along_axis(scores, best, axis=1)
        self.indices[rows] = np.take_along_axis(indices, best, axis=1)


def _largest(scores: Array, k: int) -> Array:
    """Return the columns of each row's `k` largest scores, which it overwrites."""
    if k > _MAX_PASSES or scores.shape[1] <= 2 * k:
        return np.argsort(-scores, axis=1, kind="stable")[:, :k]
    rows = np.arange(len(scores))
    columns = np.empty((len(scores), k), dtype=np.intp)
    for column in columns.T:
        column[:] = scores.argmax(axis=1)
        scores[rows, column] = -np.inf
    return columns
