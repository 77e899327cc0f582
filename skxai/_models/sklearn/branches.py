"""scikit-learn's trees as `Branches`, and the adapters for bagging and AdaBoost."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier
from sklearn.tree import DecisionTreeClassifier

from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..base import Model
from ..boosting.routing import Splits
from ..gradients.branches import Branches

# Deeper splits part a few rows each. Any blur washes them out of a gradient.
_CROWN_SPLITS = 127


def splits_of(tree: Any) -> Splits:
    """Read a `tree_`."""
    left, right = tree.children_left, tree.children_right
    return Splits.from_nodes(
        left < 0, left, right, tree.feature, tree.threshold, tree.missing_go_to_left
    )


def crown(tree: Any) -> Any:
    """Return a `tree_` with only the splits that most rows pass."""
    state = tree.__getstate__()
    nodes = state["nodes"]
    if len(splits := np.flatnonzero(nodes["left_child"] >= 0)) <= _CROWN_SPLITS:
        return tree
    # A node has more rows than its children, so whole paths are kept.
    sizes = nodes["n_node_samples"][splits]
    splits = splits[sizes > np.partition(sizes, -_CROWN_SPLITS - 1)[-_CROWN_SPLITS - 1]]
    kept = np.sort(np.r_[0, nodes["left_child"][splits], nodes["right_child"][splits]])
    nodes = nodes[kept]
    for side in "left_child", "right_child":
        nodes[side] = np.where(
            np.isin(kept, splits), kept.searchsorted(nodes[side]), -1
        )
    top = type(tree)(tree.n_features, tree.n_classes, tree.n_outputs)
    top.__setstate__(
        state
        | {"node_count": len(kept), "nodes": nodes, "values": state["values"][kept]}
    )
    return top


def averaged(
    trees: list[Any],
    proba: list[Array],
    check: Callable[[Rows], Matrix],
    columns: list[Array] | None = None,
) -> Branches:
    """Describe the mean of trees, given each node's `proba`.

    `check` turns inputs into what a tree takes. Each may see only some `columns`.
    """
    splits = list(map(splits_of, trees))
    if columns is not None:
        pairs = zip(splits, columns, strict=True)
        splits = [replace(s, features=own[s.features.clip(0)]) for s, own in pairs]
    # Of two classes, one tells all.
    values = [(p[:, 1:] if p.shape[1] == 2 else p) / len(trees) for p in proba]
    leaves = partial(_leaves, trees, check, columns)
    return Branches(splits, values, [0] * len(trees), leaves, logit_scale=None)


def _leaves(
    trees: list[Any],
    check: Callable[[Rows], Matrix],
    columns: list[Array] | None,
    inputs: Rows,
) -> Array:
    X = check(inputs)
    dtype = np.min_scalar_type(max(tree.node_count for tree in trees))
    leaves = np.empty((len(trees), X.shape[0]), dtype)
    for i, tree in enumerate(trees):
        leaves[i] = tree.apply(X if columns is None else X[:, columns[i]])
    return leaves


class _TreeCommittee(Model):
    """A meta-estimator whose members are all decision trees."""

    is_tree = True
    _kind: type

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, cls._kind) and isinstance(
            getattr(estimator, "estimator_", None), DecisionTreeClassifier
        )

    def _checked(self, inputs: Rows) -> Matrix:
        return self.numeric(inputs, dtype=np.float32, ensure_all_finite="allow-nan")


class BaggedTrees(_TreeCommittee):
    """The adapter for a `BaggingClassifier` of decision trees."""

    _kind = BaggingClassifier

    def branches(self) -> Branches:
        parts, classes = self.estimator.estimators_, np.eye(len(self.classes))
        trees = [crown(part.tree_) for part in parts]
        proba = [
            tree.value[:, 0] @ classes[part.classes_.astype(np.intp)]
            for tree, part in zip(trees, parts, strict=True)
        ]
        return averaged(
            trees, proba, self._checked, self.estimator.estimators_features_
        )


class AdaBoostedTrees(_TreeCommittee):
    """The adapter for an `AdaBoostClassifier` of decision trees."""

    _kind = AdaBoostClassifier

    def branches(self) -> Branches:
        n_classes, weights = len(self.classes), self.estimator.estimator_weights_
        trees = [part.tree_ for part in self.estimator.estimators_]
        # A tree adds 1 to its class, and takes as much from the others together.
        votes = (n_classes * np.eye(n_classes) - 1) / max(n_classes - 1, 1)
        votes = np.diff(votes) if n_classes == 2 else votes
        values = [
            weight / weights.sum() * votes[tree.value[:, 0].argmax(axis=1)]
            for tree, weight in zip(trees, weights, strict=False)
        ]
        leaves = partial(_leaves, trees, self._checked, None)
        splits, scale = list(map(splits_of, trees)), 1 / max(n_classes - 1, 1)
        return Branches(splits, values, [0] * len(trees), leaves, scale)
