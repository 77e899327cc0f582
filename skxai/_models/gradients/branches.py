"""Trees in terms that do not depend on their library, and the slopes of their splits.

Blur each input by Gaussian noise. To first order, every split on a row's path then adds
a slope along its own column: the jump between its two sides' mean values, times the
noise's density at the row's distance from the threshold. That density is averaged over
the rows of each leaf, so a leaf has one gradient.

A split on a category or on a missing value has no threshold. Its slope along each
level's axis is that of a ridge regression of the side taken.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ..._utils.rows import dense, stack
from ..._utils.typing import Array, Matrix, Rows
from ..boosting.routing import Splits
from .table import TableEmbedding

#: The noise's standard deviation, in typical differences between rows.
NOISE = 1 / 3
# With this factor, two levels give about the slope of a column of 0 and 1.
_LEVEL_SLOPE = 0.55
# A leaf's density is a mean over at most this many rows, and a fraction of a row that
# stands in where the sample has none.
_ROWS_PER_LEAF, _EMPTY_LEAF = 32, 0.1
# More standard deviations than any density reaches, and few enough for float32.
_FAR = 1e6
# Slopes are float32, unless a sentinel such as 1e30 makes them this large or small.
_FLOAT32_DIGITS = 12


@dataclass
class Branches:
    """A classifier's trees, in terms that do not depend on its library."""

    #: Only their children, features and thresholds are read.
    splits: list[Splits]
    #: For each tree, what each leaf adds to some outputs, and the first of those.
    values: list[Array]
    outputs: list[int]
    #: Gives the (trees, rows) leaves that rows reach.
    leaves: Callable[[Rows], Array]
    #: What turns the sums into logits, but for an offset. None if they are
    #: probabilities, which `values` then need only approximate.
    logit_scale: float | None

    @property
    def first_leaves(self) -> Array:
        """Where each tree's leaves start among all trees', and then their number."""
        return np.cumsum([0, *map(len, self.values)], dtype=np.int32)


class _Nodes:
    """All trees' nodes in one numbering: the leaves, and then the splits."""

    def __init__(self, branches: Branches) -> None:
        splits = branches.splits
        sizes = np.array([len(tree.left) for tree in splits])
        first_leaves = branches.first_leaves
        self.n_leaves = int(first_leaves[-1])
        roots = self.n_leaves + np.cumsum(sizes) - sizes
        trees = np.repeat(np.arange(len(splits)), sizes)

        def joined(name: str, dtype: type) -> Array:
            parts = [np.zeros(self.n_leaves), *(getattr(t, name) for t in splits)]
            return np.concatenate(parts).astype(dtype)

        self.features, self.thresholds = (
            joined("features", int),
            joined("thresholds", float),
        )
        self.children = np.array([joined("left", int), joined("right", int)])
        own = self.children[:, self.n_leaves :]
        own[:] = np.where(own < 0, first_leaves[trees] + ~own, roots[trees] + own)
        self.parents = np.full(len(self.features), -1)
        #: The splits at each depth. Arrays may hold others, which no parent points to.
        self.levels = [roots[sizes > 0]]
        while len(level := self.levels[-1]):
            below = self.children[:, level]
            self.parents[below] = level
            self.levels.append(below[below >= self.n_leaves])

    def jumps(self, counts: Array, values: Array) -> Array:
        """Return each split's mean value on the right, minus that on the left."""
        totals = np.zeros((len(self.parents), 1 + values.shape[1]))
        totals[: self.n_leaves] = np.column_stack([counts, counts[:, None] * values])
        jumps = np.zeros((len(self.parents), values.shape[1]), np.float32)
        for level in reversed(self.levels):
            left, right = totals[self.children[:, level]]
            totals[level] = left + right
            jumps[level] = right[:, 1:] / right[:, :1] - left[:, 1:] / left[:, :1]
        return jumps

    def paths(self) -> Matrix:
        """Return a (leaves, nodes) matrix: 1 where a path goes right, and -1 left."""
        leaves = below = np.arange(self.n_leaves)
        steps = []
        while len(leaves):
            has_parent = self.parents[below] >= 0
            leaves, below = leaves[has_parent], below[has_parent]
            above = self.parents[below]
            steps.append([2 * (self.children[1, above] == below) - 1, leaves, above])
            below = above
        sides, *cells = np.hstack(steps)
        shape = self.n_leaves, len(self.parents)
        return sparse.csr_array((sides.astype(np.float32), tuple(cells)), shape)


def leaf_gradients(
    branches: Branches,
    leaves: Array,
    table: TableEmbedding,
    sample: Rows,
    factors: Array | float,
) -> list[Matrix]:
    """Return the (leaves, axes) gradients of each column of the trees' values.

    The leaves' shares and positions are those of a `sample` of inputs, which reach
    `leaves`. The trees get the table's columns times `factors`, plus some constant.
    """
    nodes = _Nodes(branches)
    reached = (leaves + branches.first_leaves[:-1, None]).T
    members, paths = one_hot(reached, nodes.n_leaves).T.tocsr(), nodes.paths()
    counts = np.diff(members.indptr) + _EMPTY_LEAF
    jumps = nodes.jumps(counts, np.concatenate(branches.values))
    weights, directions = _number_slopes(nodes, paths, members, table, sample, factors)
    if len(table.columns) > len(table.inverse):
        by_levels = _level_slopes(nodes, paths, members, table, sample)
        weights = stack([weights, abs(paths)], axis=1)
        directions, jumps = stack([directions, by_levels]), np.vstack([jumps, jumps])
    return [weights @ (directions * own[:, None]).tocsr() for own in jumps.T]


def one_hot(leaves: Array, n_leaves: int) -> Matrix:
    """Flag the (rows, trees) `leaves`."""
    starts = np.arange(0, leaves.size + 1, leaves.shape[1], dtype=leaves.dtype)
    cells = np.ones(leaves.size, np.float32), leaves.ravel(), starts
    return sparse.csr_array(cells, (len(leaves), n_leaves))


def _number_slopes(
    nodes: _Nodes,
    paths: Matrix,
    members: Matrix,
    table: TableEmbedding,
    sample: Rows,
    factors: Array | float,
) -> tuple[Matrix, Matrix]:
    """Return the (leaves, nodes) mean densities, and the (nodes, axes) unit slopes."""
    n_numbers, n_nodes = len(table.inverse), len(nodes.parents)
    axis_of = np.full(max(nodes.features.max(), table.columns.max(initial=0)) + 1, -1)
    is_used = table.spread[:n_numbers] > 0
    axis_of[table.columns[:n_numbers][is_used]] = np.flatnonzero(is_used)
    splits = np.unique(paths.indices)
    splits = splits[axis_of[nodes.features[splits]] >= 0]
    axes, positions = np.unique(axis_of[nodes.features[splits]], return_inverse=True)
    noise = NOISE * table.spread[axes]
    slopes = 1 / (np.sqrt(2 * np.pi) * noise[positions])
    if (np.abs(np.log10(noise)) < _FLOAT32_DIGITS).all():
        slopes = slopes.astype(np.float32)
    shape = n_nodes, len(table.spread)
    directions = sparse.csr_array((slopes, (splits, axes[positions])), shape)

    # Numbers and thresholds in units of the noise. A missing one is near no threshold.
    numbers = dense(table.numbers(sample)[:, axes])
    units = noise / table.inverse[axes] * np.broadcast_to(factors, n_numbers)[axes]
    origin = np.nan_to_num(numbers[0], posinf=0, neginf=0)
    numbers = np.nan_to_num((numbers - origin) / units, nan=_FAR).clip(-_FAR, _FAR)
    thresholds = (nodes.thresholds[splits] - origin[positions]).clip(-1e100, 1e100)
    thresholds = (thresholds / units[positions]).clip(-2 * _FAR, 2 * _FAR)
    cells = paths[:, splits]
    cells.data = _mean_densities(cells, members, numbers, positions, thresholds)
    weights = sparse.csr_array(
        (cells.data, splits[cells.indices], cells.indptr), paths.shape
    )
    return weights, directions


def _mean_densities(
    paths: Matrix, members: Matrix, numbers: Array, columns: Array, thresholds: Array
) -> Array:
    """Average exp(-(x - t)² / 2) over a leaf's rows, for each entry of `paths`."""
    counts = np.diff(members.indptr)
    leaves = np.repeat(np.arange(len(counts)), np.diff(paths.indptr))
    flat, totals = (
        numbers.T.astype(np.float32).ravel(),
        np.zeros(len(leaves), np.float32),
    )
    sizes = np.minimum(counts, _ROWS_PER_LEAF)[leaves]
    # By falling size, the entries that have a kth row come first.
    order = np.argsort(-sizes.astype(np.int8), kind="stable")
    firsts, splits = members.indptr[leaves[order]], paths.indices[order]
    starts, cuts = columns[splits] * len(numbers), thresholds[splits].astype(np.float32)
    for k in range(sizes.max(initial=0)):
        n = np.count_nonzero(sizes > k)
        gaps = flat.take(starts[:n] + members.indices.take(firsts[:n] + k)) - cuts[:n]
        totals[:n] += np.exp(np.maximum(-0.5 * gaps * gaps, -50))
    totals[order] = totals.copy()
    return (totals + 0.5 * _EMPTY_LEAF) / (sizes + _EMPTY_LEAF).astype(np.float32)


def _level_slopes(
    nodes: _Nodes, paths: Matrix, members: Matrix, table: TableEmbedding, sample: Rows
) -> Matrix:
    """Return the (nodes, axes) unit slopes along categories and missing values."""
    start = len(table.inverse)
    flags = sparse.csr_array(table.encode(sample)[:, start:], dtype=np.float32)
    splits = np.flatnonzero(np.isin(nodes.features, table.columns[start:]))
    sides = paths[:, splits].T.tocsr()
    within, in_leaves = abs(sides), members @ flags
    counts = np.diff(members.indptr)
    sizes, balances = within @ counts, sides @ counts
    shares = (within @ in_leaves).tocoo()
    is_own = nodes.features[splits[shares.row]] == table.columns[start + shares.col]
    rows, axes = shares.row[is_own], shares.col[is_own]
    share = shares.data[is_own] / sizes[rows]
    # Sides are -1 and 1, so their covariance with a flag is twice that of going right.
    products = dense((sides @ in_leaves)[rows, axes]).ravel() if len(rows) else 0
    covariances = (products - balances[rows] * share) / sizes[rows] / 2
    slopes = _LEVEL_SLOPE * covariances / (share * (1 - share) + NOISE**2)
    cells = slopes.astype(np.float32), (splits[rows], start + axes)
    return sparse.csr_array(cells, (paths.shape[1], len(table.spread)))
