"""scikit-learn's two gradient boosting models."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import ensemble as boosters
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils import compute_sample_weight
from sklearn.utils.validation import validate_data

from ..._utils.sklearn_private import openmp_threads
from ..._utils.typing import Array, Estimator, Rows
from ..gradients.branches import Branches
from ..sklearn.branches import splits_of
from ..sklearn.holdout import without_validation_rows
from . import losses
from .base import BoosterModel
from .ensemble import Ensemble, History
from .intercepts import Intercept, centred, from_mean, from_quantile
from .newton import Newton
from .quantiles import HuberMean, Quantile
from .rounds import LeafRule, Tree
from .routing import Splits, from_bits


class _ScikitLearnBooster(BoosterModel):
    takes_offsets = False

    def _objective(self, softmax_factor: float) -> tuple[losses.Loss, LeafRule]:
        loss = self.estimator._loss
        # Without weights, histogram boosting interpolates between two rows.
        reach = int(self.had_weights() is False)
        match type(loss).__name__:
            case "HalfSquaredError":
                return losses.SquaredError(), Newton()
            case "HalfBinomialLoss":
                return losses.Logistic(), Newton()
            case "HalfMultinomialLoss":
                return losses.Softmax(softmax_factor), Newton()
            case "ExponentialLoss":
                return losses.Exponential(), Newton()
            case "HalfPoissonLoss":
                return losses.Tweedie(1), Newton()
            case "HalfGammaLoss":
                return losses.Tweedie(2), Newton()
            case "HalfTweedieLoss":
                return losses.Tweedie(loss.closs.power), Newton()
            case "AbsoluteError":
                return losses.Pinball(0.5, scale=2), Quantile(0.5, reach)
            case "PinballLoss":
                quantile = loss.closs.quantile
                return losses.Pinball(quantile), Quantile(quantile, reach)
            case "HuberLoss" if isinstance(self, GradientBoostingModel):
                return losses.Huber(loss.closs.delta), HuberMean(loss.quantile)
            case name:
                raise self.refusal(
                    f"the loss {name}", "Give `loss` one of its strings."
                )

    def _without_validation_rows(self, labels: Array, seed: Any) -> Array | None:
        fraction = self.estimator.validation_fraction
        return without_validation_rows(
            labels, fraction, seed, stratify=self.is_classifier
        )


def _intercept(history: History, quantile: float | None) -> Intercept:
    """Return the labels' quantile, or else the link of their mean."""
    ensemble = history.ensemble
    rows = ensemble.loss, history.y, history.weights
    if quantile is not None:
        return from_quantile(*rows, quantile, ensemble.start)
    return centred(from_mean(*rows)) if len(history.y) > 1 else from_mean(*rows)


class GradientBoostingModel(_ScikitLearnBooster):
    """`GradientBoostingClassifier` and `GradientBoostingRegressor`."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(
            estimator,
            boosters.GradientBoostingClassifier | boosters.GradientBoostingRegressor,
        )

    def trained_rows(self, labels: Array) -> Array | None:
        if self.estimator.n_iter_no_change is None:
            return super().trained_rows(labels)
        return self._without_validation_rows(labels, self.estimator.random_state)

    def held_out_share(self) -> float:
        return self.estimator.validation_fraction

    def counted(self, weights: Array) -> Array:
        return (weights > 0).astype(float)

    def read(self, targets: Array, weights: Array) -> Ensemble:
        estimator = self.estimator
        n_outputs, rate = estimator.n_trees_per_iteration_, estimator.learning_rate
        if not rate:
            raise self.refusal(
                "learning_rate=0", "Its trees add nothing to a prediction."
            )
        rounds = [
            [
                _tree(part.tree_, number * n_outputs + k, k, rate)
                for k, part in enumerate(parts)
            ]
            for number, parts in enumerate(estimator.estimators_)
        ]
        loss, rule = self._objective(n_outputs / max(n_outputs - 1, 1))
        start = np.zeros(n_outputs)
        if self._has_plain_start():
            row = np.zeros((1, estimator.n_features_in_), np.float32)
            (start,) = estimator._raw_predict_init(row)
        ensemble = Ensemble(rounds, loss, rule, start, estimator.subsample)
        if estimator.init not in (None, "zero") and not self._has_plain_start():
            ensemble.fixed.append("the init estimator")
        return ensemble

    def _has_plain_start(self) -> bool:
        init = self.estimator.init_
        if isinstance(init, DummyClassifier):
            return init.strategy == "prior"
        return isinstance(init, DummyRegressor) and init.strategy != "constant"

    def intercepts(
        self, history: History, targets: Array, weights: Array
    ) -> list[Intercept]:
        if not self._has_plain_start():
            return []
        init = self.estimator.init_
        quantiles = {"median": 0.5, "quantile": getattr(init, "quantile", None)}
        return [_intercept(history, quantiles.get(init.strategy))]

    def branches(self) -> Branches:
        estimator = self.estimator
        trees = [part.tree_ for part in estimator.estimators_.flat]
        return self._branches(
            list(map(splits_of, trees)),
            [estimator.learning_rate * tree.value[:, 0, 0] for tree in trees],
            estimator.n_trees_per_iteration_,
            scale=2 if estimator.loss == "exponential" else 1,
        )

    def _checked(self, inputs: Rows) -> Rows:
        return validate_data(
            self.estimator,
            inputs,
            dtype=np.float32,
            order="C",
            accept_sparse="csr",
            reset=False,
        )

    def start(self, ensemble: Ensemble, inputs: Rows) -> Array:
        return self.estimator._raw_predict_init(self._checked(inputs)).T.copy()

    def _apply(self, inputs: Rows) -> Array:
        X, parts = self._checked(inputs), self.estimator.estimators_.flat
        return np.array([part.apply(X, check_input=False) for part in parts]).T


def _tree(tree: Any, position: int, output: int, rate: float) -> Tree:
    is_leaf = tree.children_left < 0
    return Tree(
        position,
        output,
        rate * tree.value[:, 0, 0] * is_leaf,
        rate,
        counts=tree.n_node_samples * is_leaf,
        weights=tree.weighted_n_node_samples * is_leaf,
    )


class HistGradientBoostingModel(_ScikitLearnBooster):
    """`HistGradientBoostingClassifier` and `HistGradientBoostingRegressor`."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(
            estimator,
            boosters.HistGradientBoostingClassifier
            | boosters.HistGradientBoostingRegressor,
        )

    def categorical_columns(self, n_columns: int) -> Array | None:
        return self.estimator.is_categorical_

    def trained_rows(self, labels: Array) -> Array | None:
        estimator = self.estimator
        size = (estimator.do_early_stopping_ and estimator.validation_fraction) or 0
        held_out = size if size >= 1 else np.ceil(size * len(labels))
        # Given X_val it does not split, which only the size of its trees shows.
        if held_out and self._n_trained() + held_out == len(labels):
            return self._without_validation_rows(labels, int(estimator._random_seed))
        return super().trained_rows(labels)

    def _n_trained(self) -> int:
        return int(self.estimator._predictors[0][0].nodes["count"][0])

    def held_out_share(self) -> float:
        size = self.estimator.validation_fraction or 0
        return size if size < 1 else size / (size + self._n_trained())

    def had_weights(self) -> bool:
        return getattr(self.estimator, "_fitted_with_sw", False)

    def row_weights(self, targets: Array, weights: Array) -> Array:
        if not self.is_classifier:
            return weights
        # It looks a class's weight up by its position, not by its label.
        return weights * compute_sample_weight(self.estimator.class_weight, targets)

    def read(self, targets: Array, weights: Array) -> Ensemble:
        estimator, rounds = self.estimator, []
        for number, predictors in enumerate(estimator._predictors):
            trees = []
            for k, nodes in enumerate(predictor.nodes for predictor in predictors):
                # A root that found no split keeps the value 0.
                l2 = estimator.l2_regularization + 1e-15 if len(nodes) > 1 else np.inf
                trees.append(
                    Tree(
                        number * len(predictors) + k,
                        k,
                        nodes["value"] * nodes["is_leaf"],
                        estimator.learning_rate,
                        l2,
                        counts=nodes["count"].astype(int) * nodes["is_leaf"],
                    )
                )
            rounds.append(trees)
        start = estimator._baseline_prediction[0].astype(float)
        ensemble = Ensemble(rounds, *self._objective(1), start)
        constraints = estimator.monotonic_cst
        if isinstance(constraints, dict):
            constraints = list(constraints.values())
        if np.any(constraints) and isinstance(ensemble.rule, Newton):
            ensemble.ignored.append("the monotonic constraints")
        return ensemble

    def intercepts(
        self, history: History, targets: Array, weights: Array
    ) -> list[Intercept]:
        return [_intercept(history, getattr(history.ensemble.rule, "quantile", None))]

    def branches(self) -> Branches:
        estimator, splits = self.estimator, self._splits()
        if estimator.is_categorical_ is not None:  # its trees get those columns first
            columns = np.argsort(~estimator.is_categorical_, kind="stable")
            splits = [replace(tree, features=columns[tree.features]) for tree in splits]
        nodes = (tree.nodes for trees in estimator._predictors for tree in trees)
        values = [own["value"] * own["is_leaf"] for own in nodes]
        return self._branches(splits, values, estimator.n_trees_per_iteration_)

    def _splits(self) -> list[Splits]:
        return [_splits(tree) for trees in self.estimator._predictors for tree in trees]

    def _compared(self, inputs: Rows) -> Array:
        return self.estimator._preprocess_X(inputs, reset=False)

    def _apply(self, inputs: Rows) -> Array:
        X = self.estimator._preprocess_X(inputs, reset=False)
        known = self.estimator._bin_mapper.make_known_categories_bitsets()
        leaves = [
            _numbering_its_leaves(predictor).predict(X, *known, openmp_threads())
            for predictors in self.estimator._predictors
            for predictor in predictors
        ]
        return np.array(leaves).T


def _splits(predictor: Any) -> Splits:
    nodes = predictor.nodes
    names = "left", "right", "feature_idx", "num_threshold", "missing_go_to_left"
    splits = Splits.from_nodes(nodes["is_leaf"], *(nodes[name] for name in names))
    for node in np.flatnonzero(nodes["is_categorical"]).tolist():
        words = predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]]
        splits.categories[node] = from_bits(words)
    return splits


def _numbering_its_leaves(predictor: Any) -> Any:
    """Copy a histogram tree so that it predicts node numbers. It has no `apply`."""
    predictor = copy(predictor)
    predictor.nodes = predictor.nodes.copy()
    predictor.nodes["value"] = np.arange(len(predictor.nodes))
    return predictor
