"""Drawing a query's neighbours from a density over a table's rows.

A drawn row is held as its *sources*: for each column, the reference row whose cell it
copies. So every value is one that the user's data has, whatever its type.
"""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist, squareform
from scipy.special import logsumexp, ndtr, ndtri

from .._utils.rows import spaced
from .._utils.typing import Array
from .columns import Cells, Columns, sortable
from .paths import Paths, differs, walking_orders
from .regression import kernel_weights

_POOL_SIZE = 4096
_BANDWIDTHS = (0.05, 0.1, 0.2, 0.4)
# A column with at most this many values keeps them, as a category does.
_FEW_VALUES = 20
_MIN_STEPS = 4
_GOLDEN = (5**0.5 - 1) / 2
# The part of the noise that ignores correlations, so that it has full rank.
_UNCORRELATED_SHARE = 0.05
# Cramér's V, which is about 0.45 for a correlation of 0.75.
_STRONG_ASSOCIATION = 0.45
_NEAR_SHARE = 0.3


class Neighbourhoods:
    """A pool of draws from the density, from which each query picks its neighbours."""

    def __init__(
        self, columns: Columns, n_samples: int, seed: int, *, independent: bool
    ) -> None:
        rng, self._columns = np.random.default_rng(seed), columns
        values = sortable(columns.reference.values)
        distinct = [np.unique(column, return_index=True)[1] for column in values]
        rows = np.tile(np.arange(_POOL_SIZE) % values.shape[1], (len(values), 1))
        if independent:
            pool, groups = rng.permuted(rows, axis=1), np.arange(len(values))
        else:
            is_smooth = ~columns.is_category & [len(d) > _FEW_VALUES for d in distinct]
            rows[is_smooth] = _smoothed(values[is_smooth], rows[0], rng)
            pool, groups = rows, _groups(columns)
        tame = _winsorised(columns)
        pool = np.take_along_axis(tame, pool, axis=1)
        cells = columns.gather(columns.reference, pool)
        self._positions = columns.positions(cells)
        # A row for each draw, as queries pick whole ones.
        self._pool = pool.T.astype(np.int16, order="C")
        self._values = sortable(cells.values).T.copy()
        self._examples = np.array(
            [
                sources[each[np.linspace(0, len(each) - 1, _MIN_STEPS, dtype=int)]]
                for sources, each in zip(tame, distinct, strict=True)
            ]
        )
        # A narrow table needs few steps, and spends the rest on whole neighbours.
        self._orders = walking_orders(groups, max(2, n_samples // 7), rng)
        # By steps of the golden ratio, so that any first few are spread evenly.
        self._draws = (rng.random() + np.arange(n_samples - 1) * _GOLDEN) % 1

    def paths(self, query: Cells, width: float | str) -> Paths:
        """Draw from the density times a kernel around the query, and plan the paths."""
        columns, budget = self._columns, len(self._draws)
        distances = columns.distances(self._positions, columns.positions(query)[:, 0])
        totals = np.cumsum(weights(distances, width))

        def draw(draws: Array) -> Array:
            return totals.searchsorted(draws * totals[-1])

        picks = draw(self._draws[: len(self._orders)])
        starts = self._pool[picks].T
        is_step = (self._values[picks] != sortable(query.values).T).T
        # Where the neighbours agree with the query, other values show the effect.
        sure = min(budget // len(starts), len(self._orders))
        lacking = np.flatnonzero(is_step[:, :sure].sum(axis=1) < _MIN_STEPS)[:, None]
        if len(lacking):
            places = (_MIN_STEPS * lacking + np.arange(_MIN_STEPS)) % sure
            starts[lacking, places] = self._examples[lacking[:, 0]]
            values = np.take_along_axis(columns.reference.values, starts[:, :sure], 1)
            is_step[:, :sure] = differs(values, query)

        costs = is_step.sum(axis=0).cumsum()
        n = costs.searchsorted(budget, "right")
        others = self._pool[draw(self._draws[n:][: budget - costs[n - 1]])].T
        return Paths(
            np.hstack([starts[:, :n], others]),
            self._orders[:n],
            is_step[:, :n],
        )


def as_drawn(
    columns: Columns, cells: Cells, rows: Array, query: Cells, width: float | str
) -> Paths:
    """Weigh the `rows` that a user's sampler gave. They are never recombined."""
    positions = columns.positions(cells.take(rows))
    distances = columns.distances(positions, columns.positions(query)[:, 0])
    no_paths = np.empty((0, len(positions)), dtype=np.intp)
    sources = np.tile(rows, (len(positions), 1))
    return Paths(sources, no_paths, no_paths.T > 0, weights(distances, width))


def weights(distances: Array, width: float | str) -> Array:
    """Return kernel weights. By default they fall to 1/e over the nearest 30%."""
    if isinstance(width, str):
        edge = int(_NEAR_SHARE * len(distances))
        squares = np.partition(np.square(distances, dtype=np.float64), edge)
        width = np.sqrt(
            max(squares[edge] - squares.min(), 0.05 * squares.mean(), 1e-12)
        )
    return kernel_weights(distances, float(width))


def _winsorised(columns: Columns) -> Array:
    """Return a source for each reference cell: itself, unless it is a gross outlier.

    One is next to ordinary values in rank, but is no neighbour of theirs. Were it
    drawn, it could decide the effect of every column that it interacts with.
    """
    values = columns.reference.values
    sources, sides = np.indices(values.shape)[1], columns.knots.outlier_sides(values)
    for column, side, rows in zip(values, sides, sources, strict=True):
        others = rows[(side == 0) & ~np.isnan(column)]
        if side.any() and len(others):
            rows[side < 0] = others[column[others].argmin()]
            rows[side > 0] = others[column[others].argmax()]
    return sources


def _smoothed(values: Array, rows: Array, rng: np.random.Generator) -> Array:
    """Return the sources of `rows` once a kernel density estimate's noise moves them.

    The noise acts on normal scores, so each column keeps its own distribution.
    """
    if not len(values):
        return np.empty((0, len(rows)), np.intp)
    # The same order of ties for every seed, so that the bandwidth is the same too.
    n, ties = values.shape[1], np.random.default_rng(0).random(values.shape)
    order = np.lexsort((ties, values))
    scores = ndtri((order.argsort(axis=1) + 0.5) / n)
    correlation = (1 - _UNCORRELATED_SHARE) * scores @ scores.T / n
    root = np.linalg.cholesky(correlation + _UNCORRELATED_SHARE * np.eye(len(scores)))
    bandwidth = _bandwidth(np.linalg.solve(root, scores).T)
    noise = root @ rng.standard_normal((len(root), len(rows)))
    moved = np.sqrt(1 - bandwidth**2) * scores[:, rows] + bandwidth * noise
    places = np.minimum(ndtr(moved) * n, n - 1).astype(np.intp)
    return np.take_along_axis(order, places, axis=1)


def _bandwidth(points: Array) -> float:
    """Return the bandwidth under which held-out points are likeliest."""
    held_out = spaced(len(points), min(64, len(points) // 4))
    rest = np.delete(points, held_out, axis=0)
    squares = cdist(points[held_out], rest, "sqeuclidean")

    def log_likelihood(bandwidth: float) -> float:
        densities = logsumexp(-squares / (2 * bandwidth**2), axis=1)
        return (densities - points.shape[1] * np.log(bandwidth)).sum()

    return max(_BANDWIDTHS, key=log_likelihood)


def _groups(columns: Columns) -> Array:
    """Label the sets of columns that depend strongly on one another."""
    values, ranks = columns.reference[:2]
    if len(values) == 1:
        return np.zeros(1, dtype=np.intp)
    indicators = []
    for j, quartiles in enumerate((4 * ranks).astype(np.intp)):
        bins = quartiles
        if columns.is_category[j]:
            is_common = values[j] == columns.common[columns.common[:, 0] == j, 1:]
            bins = np.arange(1, len(is_common) + 1) @ is_common
        has = bins == np.unique(bins)[:, None]
        indicators.append((has / np.sqrt(has.sum(axis=1, keepdims=True))).astype("f"))
    sizes, stacked = np.array([len(each) for each in indicators]), np.vstack(indicators)
    starts, squares = np.cumsum(sizes) - sizes, np.square(stacked @ stacked.T)
    contingency = np.add.reduceat(np.add.reduceat(squares, starts), starts, axis=1) - 1
    by_chance = np.outer(sizes - 1, sizes - 1) / values.shape[1]
    freedom = np.maximum(np.minimum.outer(sizes, sizes) - 1, 1)
    association = np.sqrt(np.clip((contingency - by_chance) / freedom, 0, 1))
    tree = linkage(squareform(1 - association, checks=False), "complete")
    return fcluster(tree, 1 - _STRONG_ASSOCIATION, "distance") - 1
