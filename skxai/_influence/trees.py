"""Influence in tree models, through the leaves, with the splits held fixed."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import compute_sample_weight

from .._kernels import inner
from .._models import Model
from .._models.boosting.sklearn import Booster
from .._models.links import log_odds, per_class
from .._models.sklearn.forest import Forest, parents
from .._models.training import other_rows
from .._utils.blocks import tiles
from .._utils.typing import Array, Matrix, Rows
from .engine import Engine

# A label is judged by the smallest node around it that holds this many rows.
_JURY = 8


def _by_leaf(leaves: Array, values: Array, sizes: list[int]) -> Matrix:
    """Spread (trees, rows) values into a sparse (rows, all nodes) matrix."""
    columns = (leaves + np.cumsum([0, *sizes[:-1]])[:, None]).T
    starts = np.arange(0, leaves.size + 1, len(leaves))
    matrix = sparse.csr_array(
        (values.T.ravel(), columns.ravel(), starts), (len(columns), sum(sizes))
    )
    matrix.eliminate_zeros()
    return matrix


def _shared_leaves(rows: Matrix, queries: Matrix) -> Iterator[tuple[slice, Array]]:
    """Yield, by tiles, sums over the leaves that a query and a row both reach."""
    queries = queries.T.tocsr().T  # converted once, as every product needs it
    for tile in tiles(rows.shape[0], queries.shape[0]):
        yield tile, np.ascontiguousarray(inner(rows[tile], queries).T)


def _grew_from(leaves: Array, weights: Array, counts: Array) -> bool:
    """Tell whether each leaf that rows reach was trained on that many of them."""
    found = np.bincount(leaves[weights > 0], minlength=len(counts))
    return bool(found.sum() == counts[0] and (found[leaves] == counts[leaves]).all())


class _LeafEngine(Engine):
    _model: Model

    def find_fault(self, model: Model) -> str:
        return ""

    @abstractmethod
    def _tiles(self, inputs: Rows, targets: Array) -> Iterator[Array]: ...

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        if targets is None:
            targets = self._model.predict(inputs)
        return targets, self._tiles(inputs, targets)


class ForestEngine(_LeafEngine):
    """Splits a forest's prediction among the training rows.

    A fully grown leaf is pure, so removing one of its rows would change nothing.
    Instead a row scores its share of the query's leaves, times how far its label
    lies from the mean. The scores sum to the prediction minus that mean.
    """

    def __init__(
        self, model: Model, inputs: Rows, targets: Array, weights: Array, *, target: str
    ) -> None:
        self._model, self._targets, self._on_loss = model, targets, target == "loss"
        self._forest = forest = Forest(model)
        self._leaves = forest.leaves(inputs)
        self._truth = (
            np.eye(len(model.classes))[targets]
            if model.is_classifier
            else targets[:, None]
        )
        drawn = [
            self._drawn(*each, weights)
            for each in zip(
                forest.trees, self._leaves, forest.draws(len(targets)), strict=True
            )
        ]
        if not all(
            map(
                _grew_from,
                self._leaves,
                drawn,
                (tree.n_node_samples for tree in forest.trees),
            )
        ):
            self.doubt = other_rows(
                f"The leaves of {model.name} do not hold these rows",
                "the rows are in another order, ",
            )
            drawn = [weights] * len(drawn)
        self._shares = np.array(
            list(map(self._leaf_shares, forest.trees, self._leaves, drawn))
        )
        self._by_leaf = _by_leaf(self._leaves, self._shares / len(drawn), forest.sizes)
        self._lift = self._truth - np.average(self._truth, axis=0, weights=weights)
        quantity = "probability" if model.is_classifier else "prediction"
        self.units = (
            "change in squared error"
            if self._on_loss
            else f"share of the {quantity} above its mean"
        )
        self.query_bytes = 40 * len(drawn)

    @staticmethod
    def _drawn(tree: Any, leaves: Array, draws: Array, weights: Array) -> Array:
        # Newer forests use the sample weights to draw rows, and not again.
        totals = np.bincount(leaves, draws, tree.node_count)
        unweighted = np.allclose(totals[leaves], tree.weighted_n_node_samples[leaves])
        return draws if unweighted else draws * weights

    def _leaf_shares(self, tree: Any, leaves: Array, drawn: Array) -> Array:
        """Return each row's share of its leaf. The leaf's values hold class weights."""
        groups, group_share = leaves, 1
        if self._model.is_classifier:
            groups = leaves * self._truth.shape[1] + self._targets
            group_share = tree.value[leaves, 0, self._targets]
        return (
            group_share * drawn / np.maximum(np.bincount(groups, drawn)[groups], 1e-300)
        )

    def _outputs(self, leaves: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Return the explained column, the prediction there and its ideal value."""
        is_classifier = self._model.is_classifier
        columns = targets if is_classifier else np.zeros(len(targets), dtype=np.intp)
        values = [
            tree.value[own, 0, columns]
            for tree, own in zip(self._forest.trees, leaves, strict=True)
        ]
        return (
            columns,
            np.mean(values, axis=0),
            np.ones(len(targets)) if is_classifier else targets,
        )

    def _finish(self, scores: Array, error: Array) -> Array:
        return scores * (scores + 2 * error) if self._on_loss else scores

    def _tiles(self, inputs: Rows, targets: Array) -> Iterator[Array]:
        leaves = self._forest.leaves(inputs)
        columns, outputs, ideal = self._outputs(leaves, targets)
        queries = _by_leaf(leaves, np.ones(leaves.shape), self._forest.sizes)
        for rows, shares in _shared_leaves(self._by_leaf, queries):
            shares *= self._lift[rows].T[columns]
            yield self._finish(shares, (ideal - outputs)[:, None])

    def self_influence(self) -> Array:
        columns, outputs, ideal = self._outputs(self._leaves, self._targets)
        scores = (
            self._shares.mean(axis=0) * self._lift[np.arange(len(columns)), columns]
        )
        return self._finish(scores, ideal - outputs)

    def mislabel_scores(self) -> Array:
        totals, votes = np.zeros_like(self._truth), np.zeros((len(self._truth), 1))
        for tree, nodes, shares in zip(
            self._forest.trees, self._leaves, self._shares, strict=True
        ):
            own = (shares * tree.weighted_n_node_samples[nodes])[:, None]
            # A tree that never drew the row is an unbiased judge, and needs no help.
            parent, needed = parents(tree), np.where(shares > 0, _JURY, 0)
            while (small := (tree.n_node_samples[nodes] < needed) & (nodes > 0)).any():
                nodes = np.where(small, parent[nodes], nodes)
            total = tree.weighted_n_node_samples[nodes, None]
            others = (tree.value[nodes, 0] * total - own * self._truth) / np.maximum(
                total - own, 1e-12
            )
            vote = np.where(own > 0, 1e-3, 1)
            totals += vote * others
            votes += vote
        return np.square(totals / votes - self._truth).sum(axis=1)


class BoostingEngine(_LeafEngine):
    """Sums a row's share of each leaf that it has in common with the query.

    A leaf's value is -rate G / (H + ridge), from the sums of its rows' gradients and
    curvatures, so row i's share is its own g in place of G. That predicts retraining
    better than the leaf's change without the row, which overlooks the splits.

    Later trees make up for a change in earlier ones once a query is well classified.
    So, as in BoostIn (Brophy, Hammoudeh and Lowd 2023), each tree counts by the
    slope of the query's loss at its stage. A regressor's output counts all alike.
    """

    def __init__(
        self,
        model: Model,
        inputs: Rows,
        targets: Array,
        weights: Array,
        *,
        target: str,
    ) -> None:
        self._model, self._targets, self._on_loss = model, targets, target == "loss"
        self._booster = booster = Booster(model)
        if getattr(model.estimator, "class_weight", None) is not None:
            weights = weights * compute_sample_weight(
                model.estimator.class_weight, targets
            )
        self._start, self._leaves = booster.run(inputs)
        is_subsampled = getattr(model.estimator, "subsample", 1) < 1
        if (
            not is_subsampled
            and not _grew_from(self._leaves[0], weights, booster.counts[0])
            and not _grew_from(
                self._leaves[0], np.ones(len(weights)), booster.counts[0]
            )
        ):
            self.doubt = other_rows(
                f"The leaves of {model.name} do not hold these rows"
            )

        self._moves = np.empty(self._leaves.shape)
        for t, outputs in self._replay(self._start, self._leaves):
            k, leaves = t % booster.n_outputs, self._leaves[t]
            if k == 0:
                derivatives = booster.derivatives(outputs, targets)
            g, h = (weights * d[:, k] for d in derivatives)
            H = (np.bincount(leaves, h) + booster.ridge + 1e-12)[leaves]
            self._moves[t] = -booster.rate * g / H
        self._outputs = outputs
        self._by_leaf = _by_leaf(self._leaves, self._moves, booster.sizes)
        self.units = "share of the prediction"
        if self._on_loss or model.is_classifier:
            self.units = (
                f"influence on the {'loss' if self._on_loss else 'log-odds'}, for "
                "ranking only"
            )
        self.query_bytes = 60 * len(self._leaves)

    def _replay(self, start: Array, leaves: Array) -> Iterator[tuple[int, Array]]:
        """Yield each tree's number and the outputs before it, updated in place."""
        outputs = start.copy()
        for t, (values, own) in enumerate(
            zip(self._booster.values, leaves, strict=True)
        ):
            yield t, outputs
            outputs[:, t % outputs.shape[1]] += values[own]

    def _directions(self, start: Array, leaves: Array, targets: Array) -> Array:
        """Return the (trees, queries) worth of a unit added to each query's leaf."""
        booster, n_outputs = self._booster, self._booster.n_outputs
        directions = np.empty(leaves.shape)
        by_stage = self._on_loss or self._model.is_classifier
        for t, outputs in self._replay(start, leaves):
            if by_stage and t % n_outputs == 0:
                directions[t : t + n_outputs] = -booster.derivatives(outputs, targets)[
                    0
                ].T
        if self._on_loss:
            return directions
        if by_stage:
            return directions / np.maximum(np.abs(directions).mean(axis=0), 1e-300)
        return np.tile(booster.prediction_slope(outputs).T, (len(leaves), 1))

    def _tiles(self, inputs: Rows, targets: Array) -> Iterator[Array]:
        start, leaves = self._booster.run(inputs)
        queries = _by_leaf(
            leaves, self._directions(start, leaves, targets), self._booster.sizes
        )
        return (scores for _, scores in _shared_leaves(self._by_leaf, queries))

    def self_influence(self) -> Array:
        return (
            self._moves * self._directions(self._start, self._leaves, self._targets)
        ).sum(axis=0)

    def mislabel_scores(self) -> Array:
        own = self._moves.reshape(-1, self._booster.n_outputs, len(self._targets)).sum(
            axis=0
        )
        left_out = self._outputs - own.T
        if self._model.is_classifier:
            return -log_odds(per_class(left_out), self._targets)
        return self._booster.losses(left_out, self._targets)
