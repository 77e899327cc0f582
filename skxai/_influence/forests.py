"""Influence in forests, as each training row's share of a prediction.

A fully grown leaf is pure, so with the splits fixed a row's removal would change
nothing. Instead the prediction is divided among the rows. Around the query's leaf in
a tree lies its *region*: the largest node of a few dozen rows. Then

    leaf's value - mean = (region's value - mean) + (leaf's value - region's value)

and each bracket is a weighted mean over rows: of y - mean in the region, and of
y - region's value in the leaf. A row's score is its terms, averaged over the trees.
The region counts because a refit moves the last splits, and draws its rows in.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import sparse

from .._kernels import paired_inner
from .._models import Model
from .._models.links import vote_logits
from .._models.sklearn.forest import Forest, Nodes
from .._models.training import Training
from .._utils.blocks import tiles
from .._utils.typing import Array, Matrix, Rows
from .engine import Engine

# A label is judged by the smallest node around it that holds this many rows.
_NEIGHBOURS = 8
# Rows are judged by the trees that never drew them, if nearly all have this many.
_MIN_JUDGES = 10


class ForestEngine(Engine):
    """Scores that sum to the prediction minus the mean label."""

    reaches_certainty = True
    is_additive = True
    caveats = ("as a share of a forest's prediction",)

    def __init__(
        self, model: Model, training: Training, target: str, forest: Forest
    ) -> None:
        self._model, self._forest, self._on_loss = model, forest, target == "loss"
        self._targets, self.doubt = training.targets, forest.doubt
        self._truth = training.targets[:, None]
        if model.is_classifier:
            self._truth = np.eye(len(model.classes))[training.targets]
        self._mean = np.average(self._truth, axis=0, weights=training.weights)
        self._regions = forest.regions
        self._starts = np.cumsum([0, *(len(tree.counts) for tree in forest.trees)])
        self._by_node = self._row_terms()
        judges = (forest.weights == 0).sum(axis=0)
        self.forgets_labels = (judges < _MIN_JUDGES).mean() < 0.01

        quantity = "probability" if model.is_classifier else "prediction"
        self.units = f"share of the {quantity} above its mean"
        if self._on_loss:
            self.units = "change in squared error"
        self.query_bytes = 64 * len(training.targets) + 100 * len(forest.trees)
        self.max_queries = int(np.clip(2**22 // len(training.targets), 1, 512))

    def _nodes(self, leaves: Array) -> Array:
        """Return the (trees, 2, rows) regions and leaves."""
        pairs = zip(self._regions, leaves, strict=True)
        return np.array([(regions[own], own) for regions, own in pairs])

    def _spread(self, nodes: Array, values: Array) -> Matrix:
        """Put (trees, 2, rows) values in a sparse (rows, all nodes) matrix."""
        values[:, 1] *= nodes[:, 0] != nodes[:, 1]  # a large leaf is its own region
        columns = (nodes + self._starts[:-1, None, None]).astype(np.int32)
        columns = columns.reshape(-1, nodes.shape[2]).T
        matrix = sparse.csr_array(
            (
                values.reshape(-1, len(columns)).T.ravel(),
                columns.ravel(),
                np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32),
            ),
            (len(columns), self._starts[-1]),
        )
        matrix.eliminate_zeros()
        return matrix

    def _row_terms(self) -> Matrix:
        """Return (all nodes, rows) shares, or for a regressor the whole terms."""
        forest = self._forest
        entries = [
            (
                terms / len(forest.trees),
                (start + nodes).astype(np.int32),
                rows.astype(np.int32),
            )
            for t, start in enumerate(self._starts[:-1])
            for terms, nodes, rows in self._tree_terms(t)
        ]
        terms, nodes, rows = map(np.concatenate, zip(*entries, strict=True))
        shape = self._starts[-1], len(self._targets)
        return sparse.coo_array((terms, (nodes, rows)), shape).tocsr()

    def _tree_terms(self, t: int) -> Iterator[tuple[Array, Array, Array]]:
        """Yield terms with their nodes and rows, for a tree's regions and leaves."""
        tree, weights = self._forest.trees[t], self._forest.weights[t]
        rows = np.flatnonzero(weights > 0)
        leaves = self._forest.leaves[t].take(rows)
        regions = self._regions[t].take(leaves)
        inner = np.flatnonzero(leaves != regions)
        for nodes, own, baselines in [
            (regions, rows, self._mean[0]),
            (leaves[inner], rows[inner], tree.values[regions[inner], 0]),
        ]:
            terms = weights[own] / np.bincount(nodes, weights[own])[nodes]
            if not self._model.is_classifier:
                terms *= (
                    self._labels(tree, nodes, self._targets[own], terms) - baselines
                )
            yield terms, nodes, own

    def _labels(self, tree: Nodes, nodes: Array, y: Array, shares: Array) -> Array:
        """Return labels like `y` whose mean in each node is that node's value."""
        if not (self._forest.holds_medians or self._forest.is_constrained):
            return y
        values = tree.values[nodes, 0]
        deviations = y - values
        if self._forest.holds_medians:
            # A far label moves a median no more than a near one does.
            limits = np.bincount(nodes, shares * abs(deviations))[nodes]
            deviations = deviations.clip(-limits, limits)
        return values + deviations - np.bincount(nodes, shares * deviations)[nodes]

    def _offsets(self, nodes: Array, classes: Array) -> Array:
        """Return how far above a class's mean the baseline of each of `nodes` lies."""
        pairs = zip(self._forest.trees, nodes, strict=True)
        values = np.array([tree.values[own, classes] for tree, own in pairs])
        offsets = np.zeros(nodes.shape)
        offsets[:, 1] = values[:, 0] - self._mean[classes]
        if self._forest.is_constrained:
            # Whatever the constraint added to a node is shared by all its rows.
            means = self._by_node @ self._truth * len(nodes)
            offsets += means[nodes + self._starts[:-1, None, None], classes] - values
        return offsets

    def _shares(
        self, leaves: Array, columns: Array, pooling: Array | None = None
    ) -> Array:
        """Return the rows' shares of one output column for each query, or pooled."""
        nodes = self._nodes(leaves)

        def sums(values: Array) -> Array:
            queries = self._spread(nodes, values)
            if pooling is not None:
                queries = sparse.csr_array(pooling) @ queries
            return (queries @ self._by_node).toarray()

        shares = sums(np.ones(nodes.shape))
        if self._model.is_classifier:
            classes = columns[:, None] if pooling is None else columns[0]
            shares *= (self._targets == classes) - self._mean[classes]
            shares -= sums(self._offsets(nodes, columns))
        return shares

    def _outputs(self, leaves: Array) -> Array:
        pairs = zip(self._forest.trees, leaves, strict=True)
        return np.asarray(sum(tree.values[own] for tree, own in pairs)) / len(leaves)

    def _columns(self, targets: Array) -> Array:
        return targets if self._model.is_classifier else np.zeros(len(targets), np.intp)

    def _on_target(self, shares: Array, leaves: Array, targets: Array) -> Array:
        """Turn (queries, rows) shares into changes of squared error, if asked."""
        if not self._on_loss:
            return shares
        ideal = 1 if self._model.is_classifier else targets[:, None]
        outputs = np.take_along_axis(
            self._outputs(leaves), self._columns(targets)[:, None], 1
        )
        return shares * (shares + 2 * (ideal - outputs))

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        if targets is None:
            targets = self._model.predict(inputs)
        leaves = self._forest.apply(inputs)
        shares = self._shares(leaves, self._columns(targets))
        shares = self._on_target(shares, leaves, targets)
        return targets, (shares[:, tile] for tile in tiles(*shares.shape[::-1]))

    def self_influence(self) -> Array:
        rows = np.arange(len(self._targets))
        return self._paired_scores(self._forest.leaves, self._targets, rows)

    def _paired_shares(self, leaves: Array, columns: Array, rows: Array) -> Array:
        """Return each query's `_shares` for its own one of `rows`."""
        nodes = self._nodes(leaves)
        values = np.ones(nodes.shape)
        if self._model.is_classifier:
            values *= (self._targets[rows] == columns) - self._mean[columns]
            values -= self._offsets(nodes, columns)
        return paired_inner(self._by_node.T.tocsr()[rows], self._spread(nodes, values))

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        leaves = self._forest.apply(inputs)
        columns = (np.full(len(rows), k) for k in range(len(self._mean)))
        return np.column_stack([self._paired_shares(leaves, k, rows) for k in columns])

    def paired_scores(self, inputs: Rows, targets: Array, rows: Array) -> Array:
        return self._paired_scores(self._forest.apply(inputs), targets, rows)

    def _paired_scores(self, leaves: Array, targets: Array, rows: Array) -> Array:
        shares = self._paired_shares(leaves, self._columns(targets), rows)
        return self._on_target(shares[:, None], leaves, targets)[:, 0]

    def outputs(self, inputs: Rows) -> Array:
        return self._outputs(self._forest.apply(inputs))

    def respond(self, outputs: Array, method: str) -> Array:
        return outputs

    def effects(self, inputs: Rows, output: int) -> Array:
        leaves = self._forest.apply(inputs)
        return self._shares(leaves, np.full(leaves.shape[1], output))

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        leaves = self._forest.apply(inputs)
        columns = (np.full(leaves.shape[1], k) for k in range(len(pooling)))
        return np.sum(
            list(map(partial(self._shares, leaves), columns, pooling)), axis=0
        )

    def left_out(self) -> Array:
        forest = self._forest
        totals, votes = np.zeros(self._truth.shape), np.zeros((len(self._truth), 1))
        for tree, leaves, own in zip(
            forest.trees, forest.leaves, forest.weights[..., None], strict=True
        ):
            # A tree that never drew the row judges it without bias, by its leaf alone.
            wider = tree.climb(tree.counts < _NEIGHBOURS)[leaves]
            nodes = np.where(own[:, 0] > 0, wider, leaves)
            values, rest = tree.values[nodes], tree.weights[nodes, None] - own
            if not forest.holds_medians:
                values += (
                    own * (values - self._truth) / np.where(rest > 1e-12, rest, np.inf)
                )
            vote = np.where(own > 0, 1e-3, 1)
            totals += vote * values
            votes += vote
        return totals / votes

    def predictions(self, outputs: Array) -> Array:
        return vote_logits(outputs) if self._model.is_classifier else outputs[:, 0]

    def left_out_views(self) -> list[Array]:
        # Regions average out the wrong labels that a leaf of one row would repeat.
        return list(map(self.predictions, self._forest.out_of_bag()))

    def mislabel_scores(self) -> Array:
        return np.square(self.left_out() - self._truth).sum(axis=1)
