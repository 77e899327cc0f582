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
        self._orders = orders
        cells = orders * self.n_paths + np.arange(self.n_paths)[:, None]
        taken = is_step.take(cells)
        self._lengths = taken.sum(axis=1)
        self._ends = self._lengths.cumsum()
        #: Each step's turn in its path, and its flat position in (columns, paths).
        self._turns = np.flatnonzero(taken)
        self._cells = cells.take(self._turns)
        self._turns %= len(neighbours)

    def samples(self, own: int) -> Array:
        """Return the rows before each step, the other neighbours, and the query.

        The result has shape (samples, columns), and `own` is the query's row.
        """
        rows = self.neighbours.T.astype(np.int32, order="C")
        turns = self._orders.argsort(axis=1).astype(np.int16).repeat(self._lengths, 0)
        steps = rows[: self.n_paths].repeat(self._lengths, axis=0)
        steps += (turns < self._turns[:, None].astype(np.int16)) * (own - steps)
        return np.vstack([steps, rows[self.n_paths :], np.full_like(rows[0], own)])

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
        effects = np.zeros(self._orders.shape[::-1])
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
