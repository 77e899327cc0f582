"""The leaves that rows reach in scikit-learn's boosters, and how they grew."""

from copy import copy
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.utils.validation import validate_data

from ..._utils.sklearn_private import openmp_threads
from ..._utils.typing import Array, Estimator, Rows
from ..base import Model
from ..sklearn.holdout import without_validation_rows
from ..training import Training

HistBoosting = (
    ensemble.HistGradientBoostingClassifier | ensemble.HistGradientBoostingRegressor
)
Boosting = ensemble.GradientBoostingClassifier | ensemble.GradientBoostingRegressor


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


class BoostingModel(Model):
    """The adapter for plain and histogram gradient boosting."""

    is_tree = True

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, Boosting | HistBoosting)

    def categorical_columns(self, n_columns: int) -> Array | None:
        return getattr(self.estimator, "is_categorical_", None)

    def boosted_trees(self, training: Training) -> Booster:
        return Booster(self)

    def trained_rows(self, labels: Array) -> Array | None:
        booster = self.estimator
        if isinstance(booster, HistBoosting):
            holds_out = booster.do_early_stopping_ and booster.validation_fraction
            seed = int(booster._random_seed)
        else:
            holds_out, seed = booster.n_iter_no_change is not None, booster.random_state
        if not holds_out:
            return super().trained_rows(labels)
        return without_validation_rows(
            labels, booster.validation_fraction, seed, stratify=self.is_classifier
        )
