"""Walking from a query's neighbours to the query, one column at a time.

Each step changes one cell, so the change in the output is that column's alone. A column
that the model ignores gets exactly nothing, whatever it is correlated with, and no
column's noise reaches another's estimate.
"""

import numpy as np

from .._utils.typing import Array
from .columns import Cells


class Paths:
    """The samples for one query, as sources (see `density`).

    `neighbours` has shape (columns, neighbours), and a path starts from each of the
    first. Path i takes the query's cells in the order ``orders[i]``, and skips those
    for which `is_step`, of shape (columns, paths), is false. `weights` are the
    neighbours' kernel weights, unless they were drawn by them.
    """

    def __init__(
        self,
        neighbours: Array,
        orders: Array,
        is_step: Array,
        weights: Array | None = None,
    ) -> None:
        self.neighbours, self.n_paths = neighbours, len(orders)
        self.weights = np.ones(neighbours.shape[1]) if weights is None else weights
        cells = orders * self.n_paths + np.arange(self.n_paths)[:, None]
        taken = is_step.take(cells)
        #: Of shape (columns, paths): the steps after which a cell is the query's.
        self._waits = np.empty(is_step.shape, np.intp)
        self._waits.put(cells, counts := taken.cumsum(axis=1))
        self._lengths = counts[:, -1]
        self._ends = self._lengths.cumsum()
        #: Each step's flat position in (columns, paths).
        self._cells = cells[taken]
        self.n_samples = len(self._cells) + neighbours.shape[1] - self.n_paths + 1

    def samples(self, own: int, out: Array) -> None:
        """Write the rows before each step, the other neighbours, and the query.

        `out` has shape (columns, samples), and `own` is the query's row.
        """
        # Along a path, a column has a run of the neighbour's cell, then of the query's.
        runs = np.full((*self._waits.shape, 2), own, out.dtype)
        runs[..., 0] = self.neighbours[:, : self.n_paths]
        lengths = np.stack([self._waits, self._lengths - self._waits], axis=-1)
        n_steps = len(self._cells)
        out[:, :n_steps] = runs.ravel().repeat(lengths.ravel()).reshape(len(out), -1)
        out[:, n_steps:-1], out[:, -1] = self.neighbours[:, self.n_paths :], own

    def sample_weights(self) -> Array:
        """Return a weight for each of the `samples`. The query was not drawn."""
        return np.concatenate(
            [np.ones(len(self._cells)), self.weights[self.n_paths :], [0]]
        )

    def at_starts(self, outputs: Array) -> Array:
        """Select the paths' starts from the outputs for `samples`."""
        return outputs[self._ends - self._lengths]

    def effects(self, outputs: Array) -> Array:
        """Return how much each column of each path's start adds to the query's output.

        `outputs` are for `samples`, and the result has shape (columns, paths).
        """
        after = outputs[1 : len(self._cells) + 1].copy()
        after[self._ends[self._lengths > 0] - 1] = outputs[-1]
        effects = np.zeros(self._waits.shape)
        effects.put(self._cells, outputs[: len(after)] - after)
        return effects

    def totals(self, effects: Array) -> Array:
        """Sum effects of shape (columns, neighbours) for each of the `samples`."""
        done = np.append(0, effects[:, : self.n_paths].take(self._cells).cumsum())
        remaining = done[self._ends].repeat(self._lengths) - done[:-1]
        return np.concatenate([remaining, effects[:, self.n_paths :].sum(axis=0), [0]])


def walking_orders(groups: Array, n: int, rng: np.random.Generator) -> Array:
    """Return `n` random orders of the columns, each followed by its reverse.

    A group's columns come together, so that a sample splits at most one group.
    """
    shape = -(-n // 2), len(groups)
    keys = rng.random(shape).argsort(axis=1)[:, groups] + rng.random(shape)
    orders = keys.argsort(axis=1)
    return np.stack([orders, orders[:, ::-1]], axis=1).reshape(-1, len(groups))[:n]


def differs(cells: Array, query: Cells) -> Array:
    """Mask the values of shape (columns, rows) that are not the query's."""
    return (cells != query.values) & ~(np.isnan(cells) & np.isnan(query.values))
