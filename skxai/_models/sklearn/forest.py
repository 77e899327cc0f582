"""The leaves that rows reach in scikit-learn's tree models, and how they grew."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import ensemble, tree

from ..._utils.typing import Array, Estimator, Rows
from ..base import Model
from ..training import Training

FORESTS = (
    tree.DecisionTreeClassifier,
    tree.DecisionTreeRegressor,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)


class Forest:
    """A decision tree or a forest of them."""

    def __init__(self, model: Model) -> None:
        self.estimator = model.estimator
        parts = getattr(self.estimator, "estimators_", [self.estimator])
        self.trees = [part.tree_ for part in parts]
        self.sizes = [tree.node_count for tree in self.trees]

    def leaves(self, inputs: Rows) -> Array:
        """Return (trees, rows) node numbers."""
        return self.estimator.apply(inputs).reshape(-1, len(self.trees)).T

    def draws(self, n_rows: int) -> Iterator[Array]:
        """Yield how often each tree drew each row, supposing these are its rows."""
        estimator = self.estimator
        if getattr(estimator, "bootstrap", False) and estimator._n_samples == n_rows:
            return (
                np.bincount(s, minlength=n_rows) for s in estimator.estimators_samples_
            )
        return (np.ones(n_rows) for _ in self.trees)


def parents(tree: Any) -> Array:
    """Return each node's parent. The root is its own."""
    result = np.zeros(tree.node_count, dtype=np.intp)
    splits = np.flatnonzero(tree.children_left >= 0)
    result[tree.children_left[splits]] = result[tree.children_right[splits]] = splits
    return result


class ForestModel(Model):
    """The adapter for decision trees and forests."""

    is_tree = True

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, FORESTS)

    def forest(self, training: Training) -> Forest:
        return Forest(self)
