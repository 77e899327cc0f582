"""scikit-learn's decision trees and forests, and the rows that each tree grew on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import ensemble, tree
from sklearn.utils import compute_sample_weight

from ..._utils.rows import spaced
from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..base import Model
from ..gradients.branches import Branches
from ..leaf_doubts import Mismatch
from ..training import Training
from .branches import averaged, crown

_FORESTS = (
    tree.DecisionTreeClassifier,
    tree.DecisionTreeRegressor,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_TREES_PROVED = 3
_REGION_ROWS = 32


class Nodes:
    """The nodes of one tree, for one of its outputs."""

    def __init__(self, tree: Any, output: int, n_columns: int) -> None:
        #: A probability for each class, or one prediction.
        self.values: Array = tree.value[:, output, :n_columns]
        #: The number of rows that a node grew on, and their summed weight.
        self.counts: Array = tree.n_node_samples
        self.weights: Array = tree.weighted_n_node_samples
        self.is_leaf: Array = tree.children_left < 0
        splits = np.flatnonzero(~self.is_leaf)
        #: The root is its own parent.
        self.parents = np.zeros(tree.node_count, dtype=np.intp)
        self.parents[tree.children_left[splits]] = splits
        self.parents[tree.children_right[splits]] = splits

    def climb(self, rises: Array) -> Array:
        """Return where each node stops, if it goes up from every node that `rises`."""
        ends = np.where(rises, self.parents, np.arange(len(rises)))
        while ((further := ends[ends]) != ends).any():
            ends = further
        return ends


@dataclass
class Forest:
    """Trees whose leaves are averaged, with their training rows."""

    trees: list[Nodes]
    #: Each training row's leaf, and its weight in that tree. Both are (trees, rows).
    leaves: Array
    weights: Array
    #: Whether a node holds its rows' median in place of their mean.
    holds_medians: bool
    #: Whether a constraint may have moved a node's value away from that.
    is_constrained: bool
    doubt: str
    #: Gives the (trees, rows) leaves that other rows reach.
    apply: Callable[[Rows], Array]

    @cached_property
    def regions(self) -> list[Array]:
        """For each tree and node, the largest node of a few dozen rows around it."""
        return [t.climb(t.counts[t.parents] <= _REGION_ROWS) for t in self.trees]

    def out_of_bag(self) -> Array:
        """Return the training rows' mean values in the trees that never drew them.

        They are (2, rows, columns): those of the leaves, and of the regions around.
        """
        is_out = self.weights == 0
        is_out[:, ~is_out.any(axis=0)] = True
        totals = np.zeros((2, is_out.shape[1], self.trees[0].values.shape[1]))
        for t, (nodes, regions) in enumerate(
            zip(self.trees, self.regions, strict=True)
        ):
            leaves = self.leaves[t, rows := np.flatnonzero(is_out[t])]
            totals[:, rows] += nodes.values[np.array([leaves, regions[leaves]])]
        return totals / is_out.sum(axis=0)[:, None]


class ForestModel(Model):
    """Decision trees, random forests and extra trees."""

    is_tree = True

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, _FORESTS)

    @cached_property
    def n_outputs(self) -> int:
        return self.estimator.n_outputs_

    @property
    def _parts(self) -> list[Estimator]:
        return getattr(self.estimator, "estimators_", [self.estimator])

    def _apply(self, inputs: Rows) -> Array:
        estimator, parts = self.estimator, self._parts
        if getattr(estimator, "n_jobs", 0) is not None:  # one tree, or its own threads
            leaves = estimator.apply(inputs).reshape(-1, len(parts))
            return np.ascontiguousarray(leaves.T)
        # A forest's `apply` spends longer on dispatching a tree than on walking it.
        X = estimator._validate_X_predict(inputs)
        return np.array([part.tree_.apply(X) for part in parts])

    def branches(self) -> Branches:
        index, n_classes = self.output_index or 0, len(self.classes)
        trees = [crown(part.tree_) for part in self._parts]
        values = [tree.value[:, index, :n_classes] for tree in trees]
        return averaged(trees, values, self._checked)

    def _checked(self, inputs: Rows) -> Matrix:
        is_one_tree = not hasattr(self.estimator, "estimators_")
        return self.estimator._validate_X_predict(inputs, *[True] * is_one_tree)

    def forest(self, training: Training) -> Forest:
        """Describe the trees, and check the training rows against their nodes."""
        estimator = self.estimator
        n_columns = len(self.classes) if self.is_classifier else 1
        forest = Forest(
            [Nodes(p.tree_, self.output_index or 0, n_columns) for p in self._parts],
            self._apply(training.inputs),
            self._tree_weights(training.labels, training.weights),
            holds_medians=estimator.criterion == "absolute_error",
            is_constrained=bool(np.any(estimator.monotonic_cst)),
            doubt="",
            apply=self._apply,
        )
        if mismatch := self._mismatch(forest, training):
            forest.doubt = mismatch.message(self.name)
            forest.weights[:] = training.weights
        return forest

    def _kept_weights(self, n_rows: int) -> Array | None:
        """Return the weights by which a forest drew its rows, since version 1.9."""
        estimator = self.estimator
        if not hasattr(estimator, "_sample_weight") or estimator._n_samples != n_rows:
            return None
        kept = estimator._sample_weight
        return np.ones(n_rows) if kept is None else kept

    def _tree_weights(self, labels: Array, weights: Array) -> Array:
        """Return the (trees, rows) weights, supposing that these are the rows."""
        estimator, n = self.estimator, len(weights)
        by_class = getattr(estimator, "class_weight", None)
        draws = getattr(estimator, "bootstrap", False) and estimator._n_samples == n
        rebalances = by_class == "balanced_subsample" and draws
        if (kept := self._kept_weights(n)) is not None:
            weights = np.ones(n) if draws else kept
        elif by_class is not None and not rebalances:
            by_class = "balanced" if isinstance(by_class, str) else by_class
            weights = weights * _class_weights(by_class, labels)
        result = np.tile(weights, (len(self._parts), 1))
        for own, rows in zip(
            result, estimator.estimators_samples_ if draws else (), strict=False
        ):
            own *= np.bincount(rows, minlength=n)
            if rebalances:
                own *= compute_sample_weight("balanced", labels, indices=rows)
        return result

    def _mismatch(self, forest: Forest, training: Training) -> Mismatch | None:
        """Return why the nodes contradict `training`, if they do."""
        chosen = spaced(len(forest.trees), _TREES_PROVED)
        trees = [(forest.trees[t], forest.leaves[t]) for t in chosen]

        def holds(check: Callable[..., bool], weights: Array, *rest: Any) -> bool:
            pairs = zip(trees, weights[chosen], strict=True)
            return all(check(*tree, own, *rest) for tree, own in pairs)

        has_rows = holds(_counts_agree, forest.weights)
        has_weights = holds(_weights_agree, forest.weights) and self._drew_by(training)
        has_labels = holds(_values_agree, forest.weights, training.targets, forest)
        if has_rows and has_weights and has_labels:
            return None
        is_weighted = (training.weights != 1).any()
        if is_weighted:
            plain = replace(training, weights=np.ones(len(training.weights)))
            weights = self._tree_weights(plain.labels, plain.weights)
            if not self._mismatch(replace(forest, weights=weights), plain):
                return Mismatch.SPURIOUS_WEIGHTS
        if not has_rows:
            # A row that was not drawn, or had a weight of 0, is in no count.
            if not all(_could_hold(*tree) for tree in trees):
                return Mismatch.ROWS
            if getattr(self.estimator, "bootstrap", False):
                same_size = self.estimator._n_samples == len(training.weights)
                return Mismatch.ORDER if same_size else Mismatch.ROWS
            return Mismatch.ROWS_OR_WEIGHTS
        if not has_weights and getattr(self.estimator, "class_weight", None) is None:
            return Mismatch.WEIGHTS if is_weighted else Mismatch.MISSING_WEIGHTS
        return Mismatch.LABELS if has_weights else Mismatch.LABELS_OR_WEIGHTS

    def _drew_by(self, training: Training) -> bool:
        """Tell whether the kept weights are the given ones, up to class weights."""
        kept, given = self._kept_weights(len(training.weights)), training.weights
        if kept is None:
            return True
        if getattr(self.estimator, "class_weight", None) is not None:
            labels = training.labels.reshape(len(given), -1).astype(str)
            groups = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
            totals = np.maximum(np.bincount(groups, given), np.finfo(float).tiny)
            given = given * (np.bincount(groups, kept) / totals)[groups]
        return np.allclose(kept, given, rtol=1e-5, atol=0)


def _class_weights(by_class: Any, labels: Array) -> Array:
    try:
        return compute_sample_weight(by_class, labels)
    except ValueError:  # the labels lack a class, which the proof then reports
        return np.ones(len(labels))


def _counts_agree(nodes: Nodes, leaves: Array, weights: Array) -> bool:
    found = np.bincount(leaves[weights > 0], minlength=len(nodes.counts))
    return np.array_equal(found, nodes.counts * nodes.is_leaf)


def _could_hold(nodes: Nodes, leaves: Array) -> bool:
    found = np.bincount(leaves, minlength=len(nodes.counts))
    return bool((found >= nodes.counts * nodes.is_leaf).all())


def _weights_agree(nodes: Nodes, leaves: Array, weights: Array) -> bool:
    found = np.bincount(leaves, weights, len(nodes.counts))
    return np.allclose(found, nodes.weights * nodes.is_leaf, rtol=1e-5, atol=0)


def _values_agree(
    nodes: Nodes, leaves: Array, weights: Array, targets: Array, forest: Forest
) -> bool:
    """Tell whether the nodes hold their rows' shares of classes, means or medians."""
    if forest.is_constrained:  # which cannot yet bind at the root's children
        leaves = nodes.climb(nodes.parents > 0)[leaves]
    totals = np.bincount(leaves, weights)
    if targets.dtype.kind != "f":
        cells = leaves * nodes.values.shape[1] + targets
        errors = (
            np.bincount(cells, weights)[cells]
            - totals[leaves] * nodes.values[leaves, targets]
        )
        return bool((abs(errors) <= 1e-5 * totals[leaves]).all())
    errors = targets - nodes.values[leaves, 0]
    rounding = 1e-6 * (abs(targets) + abs(targets).mean())
    if forest.holds_medians:
        sides = (
            np.bincount(leaves, weights * (e > rounding)) for e in (errors, -errors)
        )
        return all((side <= 0.50001 * totals).all() for side in sides)
    allowed = np.bincount(leaves, weights * rounding)
    return bool((abs(np.bincount(leaves, weights * errors)) <= allowed).all())
