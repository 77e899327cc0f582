"""The leaves that rows reach in scikit-learn's tree models, and how they grew."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np
from sklearn import ensemble, tree
from sklearn.utils.validation import validate_data

from .._utils.sklearn_private import openmp_threads
from .._utils.typing import Array, Estimator, Rows
from .base import Model
from .holdout import Boosting, HistBoosting

FORESTS = (
    tree.DecisionTreeClassifier,
    tree.DecisionTreeRegressor,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
BOOSTERS = (*Boosting.__args__, *HistBoosting.__args__)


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


class Booster:
    """Gradient boosting. Tree t adds to output ``t % n_outputs``."""

    def __init__(self, model: Model) -> None:
        self.estimator: Estimator = model.estimator
        self.loss = self.estimator._loss
        self.n_outputs: int = self.estimator.n_trees_per_iteration_
        self.rate: float = self.estimator.learning_rate
        self.ridge: float = getattr(self.estimator, "l2_regularization", 0)
        self._is_hist = isinstance(self.estimator, HistBoosting)
        if self._is_hist:
            trees = [tree for stage in self.estimator._predictors for tree in stage]
            #: What each node adds to its output, and how many rows trained it.
            self.values = [tree.nodes["value"] for tree in trees]
            self.counts = [tree.nodes["count"] for tree in trees]
            self._trees = [_numbering_its_leaves(tree) for tree in trees]
        else:
            self._trees = self.estimator.estimators_.ravel().tolist()
            self.values = [
                self.rate * tree.tree_.value[:, 0, 0] for tree in self._trees
            ]
            self.counts = [tree.tree_.n_node_samples for tree in self._trees]
        self.sizes = [len(values) for values in self.values]

    def run(self, inputs: Rows) -> tuple[Array, Array]:
        """Return the outputs before the first tree, and (trees, rows) node numbers."""
        estimator = self.estimator
        if self._is_hist:
            X = estimator._preprocess_X(inputs, reset=False)
            known = estimator._bin_mapper.make_known_categories_bitsets()
            leaves = [tree.predict(X, *known, openmp_threads()) for tree in self._trees]
            start = np.tile(estimator._baseline_prediction, (len(X), 1))
        else:
            X = validate_data(
                estimator,
                inputs,
                dtype=np.float32,
                order="C",
                accept_sparse="csr",
                reset=False,
            )
            leaves = [tree.apply(X, check_input=False) for tree in self._trees]
            start = estimator._raw_predict_init(X)
        return start, np.array(leaves, dtype=np.int32)

    def derivatives(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        """Return the loss's gradient by each output, and its Hessian's diagonal."""
        gradient, hessian = self.loss.gradient_hessian(
            targets.astype(np.float64), self._raw(outputs)
        )
        if not self.loss.differentiable or self.estimator.loss == "huber":
            hessian = np.ones_like(
                hessian
            )  # such trees are grown on the gradient alone
        return gradient.reshape(outputs.shape), hessian.reshape(outputs.shape)

    def prediction_slope(self, outputs: Array) -> Array:
        """Return the derivative of a regressor's prediction by its output."""
        is_log = self.estimator.loss in ("poisson", "gamma")
        return np.exp(outputs) if is_log else np.ones_like(outputs)

    def losses(self, outputs: Array, targets: Array) -> Array:
        """Return each row's loss."""
        return self.loss.loss(targets.astype(np.float64), self._raw(outputs))

    def _raw(self, outputs: Array) -> Array:
        return np.ascontiguousarray(outputs if self.n_outputs > 1 else outputs[:, 0])


def _numbering_its_leaves(predictor: Any) -> Any:
    """Copy a histogram tree so that it predicts node numbers. It has no `apply`."""
    predictor = copy(predictor)
    predictor.nodes = predictor.nodes.copy()
    predictor.nodes["value"] = np.arange(len(predictor.nodes))
    return predictor
