"""CatBoost, read through its leaf values, leaf weights and parameters."""

import re
from functools import cached_property
from typing import Any

import catboost
import joblib
import numpy as np

from ..._utils.typing import Array, Estimator, Rows
from ..gradients.branches import Branches
from . import losses
from .base import BoosterModel
from .catboost_trees import exported, splits_of
from .ensemble import Ensemble, History
from .intercepts import Intercept, from_mean, from_quantile
from .newton import FullNewton, Newton, Repeated
from .quantiles import Quantile
from .rounds import LeafRule, Tree

_N_EXPORTED = 5


class CatBoostModel(BoosterModel):
    """`CatBoostClassifier` and `CatBoostRegressor`.

    Its row sampling only chooses the splits. Every row counts in every leaf.
    """

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(
            estimator, catboost.CatBoostClassifier | catboost.CatBoostRegressor
        )

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self.estimator.get_all_params()

    @property
    def _threads(self) -> int:
        return self.estimator.get_params().get("thread_count", -1)

    def _apply(self, inputs: Rows) -> Array:
        return self.estimator.calc_leaf_indexes(inputs, thread_count=self._threads)

    @property
    def _is_one_vs_rest(self) -> bool:
        return self._settings["loss_function"] == "MultiClassOneVsAll"

    def categorical_columns(self, n_columns: int) -> Array:
        return np.isin(np.arange(n_columns), self.estimator.get_cat_feature_indices())

    @property
    def stopped_early(self) -> bool:
        return self.estimator.get_best_iteration() is not None

    def _parameters(self) -> dict[str, Any]:
        """Return the settings of a quiet copy. `clone` fails if one is a list."""
        estimator = self.estimator
        # These names, and their many aliases, are replaced or need validation rows.
        dropped = (
            "iterations|n_estimators|num_(boost|trees)|eta|od_|early_stop|use_best|"
            "best_model|verbose|silent|logging"
        )
        given = estimator.get_params()
        is_set = self.stopped_early or given.keys() & {"learning_rate", "eta"}
        return {name: given[name] for name in given if not re.match(dropped, name)} | {
            "iterations": estimator.tree_count_,
            # Unless it was given, it follows the number of rows.
            "learning_rate": estimator.learning_rate_ if is_set else None,
            "cat_features": estimator.get_cat_feature_indices() or None,
            "text_features": estimator.get_text_feature_indices() or None,
            "embedding_features": estimator.get_embedding_feature_indices() or None,
            "allow_writing_files": False,
            "logging_level": "Silent",
        }

    def fingerprint(self) -> str:
        return joblib.hash((self.name, self._parameters(), self.output_index))

    def _train_estimator(
        self, inputs: Rows, labels: Array, seed: int, **params: Any
    ) -> Estimator:
        return type(self.estimator)(**self._parameters()).fit(inputs, labels, **params)

    def row_weights(self, targets: Array, weights: Array) -> Array:
        by_class = self._settings.get("class_weights")
        return weights * np.array(by_class)[targets] if by_class else weights

    def _loss(self) -> losses.Loss:
        name, _, options = self._settings["loss_function"].partition(":")
        values = dict(option.split("=") for option in options.split(";") if option)
        match name:
            case "RMSE":
                return losses.SquaredError()
            case "Logloss" | "CrossEntropy" | "MultiClassOneVsAll":
                return losses.Logistic()
            case "MultiClass":
                return losses.Softmax()
            case "Poisson":
                return losses.Tweedie(1)
            case "Tweedie":
                return losses.Tweedie(float(values["variance_power"]))
            case "Huber":
                return losses.Huber(float(values["delta"]))
            case "MAE":
                return losses.Pinball(0.5, scale=2)
            case "Quantile":
                return losses.Pinball(float(values.get("alpha", 0.5)))
        raise self.refusal(
            f"the loss {name}",
            "Train it with Logloss, MultiClass, RMSE, MAE, Quantile, Huber, Poisson "
            "or Tweedie.",
        )

    def _rule(self, loss: losses.Loss, weights: Array) -> LeafRule:
        settings = self._settings
        method = settings["leaf_estimation_method"]
        if isinstance(loss, losses.Pinball) and method == "Exact":
            # In large leaves, its weighted quantile is some rows off the exact one.
            return Quantile(
                loss.quantile,
                1 + np.std(weights) / np.mean(weights) * len(weights) ** 0.5,
            )
        if isinstance(loss, losses.Pinball) or method not in ("Newton", "Gradient"):
            raise self.refusal(
                f'leaf_estimation_method="{method}"',
                "Train it with the loss's default.",
            )
        is_full = isinstance(loss, losses.Softmax) and method == "Newton"
        rule = FullNewton() if is_full else Newton(unit_curvature=method == "Gradient")
        if (n_steps := settings["leaf_estimation_iterations"]) == 1:
            return rule
        return Repeated(rule, n_steps, settings["leaf_estimation_backtracking"] != "No")

    def read(self, targets: Array, weights: Array) -> Ensemble:
        estimator, settings, loss = self.estimator, self._settings, self._loss()
        scale, bias = estimator.get_scale_and_bias()
        values = self._leaf_values()
        # The penalty is given per unit of a row's mean weight.
        l2 = settings["l2_leaf_reg"] * self.row_weights(targets, weights).mean()
        rate = scale * settings["learning_rate"]
        rounds = [
            [Tree(position, k, own, rate, l2) for k, own in enumerate(leaves.T.copy())]
            for position, leaves in enumerate(values)
        ]
        start = bias * np.ones(values[0].shape[1])
        ensemble = Ensemble(rounds, loss, self._rule(loss, weights), start)
        if settings.get("monotone_constraints"):
            ensemble.ignored.append("the monotonic constraints")
        if settings.get("model_shrink_rate") or settings.get("langevin"):
            ensemble.ignored.append("the shrinking of earlier trees")
        self._read_leaf_weights(ensemble)
        return ensemble

    def _read_leaf_weights(self, ensemble: Ensemble) -> None:
        """Add the first trees' weights, and say which leaves' rows can be known."""
        trees = [trees[0] for trees in ensemble.rounds[:_N_EXPORTED]]
        exported = self._exported
        for tree, fields in zip(trees, exported, strict=False):
            tree.weights = np.array(fields["leaf_weights"], dtype=float)
        if not exported and len(ensemble.start) == 1:
            trees[0].weights = self.estimator.get_leaf_weights()[: len(trees[0].values)]
        if not self._has_label_features():
            return
        ensemble.fixed.append("the target statistics")
        ensemble.routes_as_trained = False
        if not exported and trees[0].weights is not None:
            ensemble.leaf_groups.append((trees[0], np.zeros(len(trees[0].values), int)))
        for tree, fields in zip(trees, exported, strict=False):
            # A bit of a leaf's number tells its side of the split at that depth.
            splits = enumerate(fields["splits"] or ())
            mask = sum(
                1 << i for i, split in splits if split["split_type"] != "OnlineCtr"
            )
            ensemble.leaf_groups.append((tree, np.arange(len(tree.values)) & mask))

    @cached_property
    def _exported(self) -> list[dict[str, Any]]:
        """The first symmetric trees. `get_leaf_weights` fails on several outputs."""
        estimator = self.estimator
        if self._settings["grow_policy"] != "SymmetricTree" or not self._has_json:
            return []  # it cannot cut such a model short, or has no JSON for it
        head = estimator.copy()
        head.shrink(min(_N_EXPORTED, estimator.tree_count_))
        return exported(head)["oblivious_trees"]

    @property
    def _has_json(self) -> bool:
        estimator = self.estimator
        if (
            estimator.get_text_feature_indices()
            or estimator.get_embedding_feature_indices()
        ):
            return False
        # Infinity among the training rows makes a border that its writer refuses.
        return all(np.isfinite(own).all() for own in estimator.get_borders().values())

    def _leaf_values(self) -> list[Array]:
        """Return each tree's (leaves, outputs) values."""
        stops = np.cumsum(self.estimator.get_tree_leaf_counts(), dtype=int)
        values = self.estimator.get_leaf_values().reshape(stops[-1], -1)
        return np.split(self.estimator.get_scale_and_bias()[0] * values, stops[:-1])

    def branches(self) -> Branches | None:
        if self._is_one_vs_rest or not self._has_json:
            return None
        values = self._leaf_values()
        splits = splits_of(exported(self.estimator), values)
        if self.n_outputs > 1:
            values = [own[:, [self.output_index or 0]] for own in values]
        return self._branches(splits, values, 1)

    def _has_label_features(self) -> bool:
        """Tell whether it made features from the labels of the rows before each row."""
        estimator = self.estimator
        return bool(
            estimator.get_cat_feature_indices()
            or estimator.get_text_feature_indices()
            or estimator.get_embedding_feature_indices()
        )

    def intercepts(
        self, history: History, targets: Array, weights: Array
    ) -> list[Intercept]:
        if not self._settings.get("boost_from_average"):
            return []
        loss, start = history.ensemble.loss, history.ensemble.start
        if isinstance(loss, losses.Pinball):
            return [
                from_quantile(loss, history.y, history.weights, loss.quantile, start)
            ]
        mean = from_mean(loss, history.y, history.weights)
        shrinks = self._settings["model_shrink_rate"]  # the intercept with the trees
        return [mean._replace(values=start) if shrinks else mean]
