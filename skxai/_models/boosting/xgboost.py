"""XGBoost, read through its JSON model and configuration."""

import json
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from ..._utils.optional import is_instance
from ..._utils.typing import Array, Estimator, Rows
from ..compose.recording import seeded
from ..gradients.branches import Branches
from ..training import Training
from . import losses
from .base import BoosterModel
from .ensemble import BoostedTrees, Ensemble, History
from .intercepts import Intercept, centred, from_mean, from_newton_step, from_quantile
from .native import WrappedBooster
from .newton import Newton
from .quantiles import Quantile
from .rounds import LeafRule, Tree
from .routing import Splits, frame_values
from .xgboost_native import XGBoostBooster, predict, settings_of
from .xgboost_trees import Nodes, Shrinkage, levels_of, recover


class XGBoostModel(BoosterModel):
    """XGBoost's scikit-learn estimators, and a wrapped `Booster`."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        is_native = isinstance(getattr(estimator, "native", None), XGBoostBooster)
        return is_native or is_instance(estimator, "xgboost.XGBModel")

    @property
    def _booster(self) -> Any:
        if isinstance(self.estimator, WrappedBooster):
            return self.estimator.native.booster
        return self.estimator.get_booster()

    @property
    def _n_rounds(self) -> int:
        """Count the rounds that `predict` uses, which early stopping may limit."""
        last = getattr(self.estimator, "best_iteration", None)
        return self._booster.num_boosted_rounds() if last is None else last + 1

    @property
    def stopped_early(self) -> bool:
        return hasattr(self._booster, "best_iteration")

    @property
    def _missing(self) -> float:
        return getattr(self.estimator, "missing", np.nan)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return settings_of(self._booster)

    @cached_property
    def _model(self) -> dict[str, Any]:
        learner = json.loads(self._booster.save_raw("json"))["learner"]
        return learner["gradient_booster"]["model"]

    @property
    def _has_vector_leaves(self) -> bool:
        trees = self._model["trees"]
        return any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in trees)

    @cached_property
    def _nodes(self) -> dict[int, Nodes]:
        """The trees that make the chosen output, by their position in the model."""
        model = self._model
        if self._has_vector_leaves:
            raise self.refusal(
                'multi_strategy="multi_output_tree"',
                'Train it with multi_strategy="one_output_per_tree".',
            )
        bounds = model["iteration_indptr"][: self._n_rounds + 1]
        return {
            position: Nodes(
                model["trees"][position], number, output * (self.n_outputs == 1)
            )
            for number, (first, last) in enumerate(pairwise(bounds))
            for position, output in enumerate(model["tree_info"][first:last], first)
            if self.n_outputs == 1 or output == self.output_index
        }

    def categorical_columns(self, n_columns: int) -> Array | None:
        types = self._booster.feature_types
        return np.array(types) == "c" if types else None

    def _train_estimator(
        self, inputs: Rows, labels: Array, seed: int, **params: Any
    ) -> Estimator:
        twin = seeded(self.estimator, seed)
        if hasattr(self.estimator, "best_iteration"):
            twin.set_params(
                n_estimators=self._n_rounds, early_stopping_rounds=None, callbacks=None
            )
        return twin.fit(inputs, labels, **params)

    def _apply(self, inputs: Rows) -> Array:
        rounds = 0, self._n_rounds
        leaves = predict(
            self._booster, inputs, self._missing, pred_leaf=True, iteration_range=rounds
        )
        leaves = leaves.reshape(len(leaves), -1)
        return leaves if self.n_outputs == 1 else leaves[:, list(self._nodes)]

    def _splits(self) -> list[Splits]:
        return [tree.splits() for tree in self._nodes.values()]

    def branches(self) -> Branches | None:
        if self._settings["booster"] != "gbtree" or self._has_vector_leaves:
            return None
        nodes = self._nodes.values()
        branches = self._branches(self._splits(), [tree.values for tree in nodes], 1)
        return replace(branches, outputs=[tree.output for tree in nodes])

    def _compared(self, inputs: Rows) -> Array | None:
        if is_instance(inputs, "pandas.DataFrame"):
            levels = levels_of(self._model)
            columns = inputs.select_dtypes("category").items()
            if [list(column.cat.categories) for _, column in columns] != levels:
                return None  # the library recodes them
            inputs = frame_values(inputs, levels)
        elif not isinstance(inputs, np.ndarray):
            return None
        X = np.asarray(inputs, dtype=np.float32)
        return np.where(self._missing == X, np.nan, X)

    def _number(self, name: str) -> float:
        return float(self._settings[name])

    def row_weights(self, targets: Array, weights: Array) -> Array:
        # Even a regression scales the rows whose label is 1.
        scale = float(self._settings.get("scale_pos_weight", 1))
        return weights * np.where(targets == 1, scale, 1)

    def _objective(self, l1: float) -> tuple[losses.Loss, LeafRule]:
        newton = Newton(l1, self._number("max_delta_step") or np.inf)
        match self._settings["objective"]:
            case "reg:squarederror":
                return losses.SquaredError(), newton
            case "binary:logistic" | "reg:logistic":
                return losses.Logistic(), newton
            case "multi:softprob" | "multi:softmax":
                return losses.Softmax(2), newton
            case "count:poisson":
                return losses.Tweedie(1, np.exp(self._number("max_delta_step"))), newton
            case "reg:gamma":
                return losses.Tweedie(2), newton
            case "reg:tweedie":
                return losses.Tweedie(self._number("tweedie_variance_power")), newton
            case "reg:pseudohubererror":
                return losses.PseudoHuber(self._number("huber_slope")), newton
            case "reg:squaredlogerror":
                return losses.SquaredLogError(), newton
            case "reg:absoluteerror":
                return losses.Pinball(0.5, scale=2), Quantile(0.5)
            case "reg:quantileerror" if "," not in self._settings["quantile_alpha"]:
                quantile = float(self._settings["quantile_alpha"].strip("[]()"))
                return losses.Pinball(quantile), Quantile(quantile)
            case "reg:quantileerror":
                raise self.refusal("several quantiles", "Train a model for each.")
            case name:
                raise self.refusal(
                    f"the objective {name}",
                    "Train it with a regression, logistic or softmax objective.",
                )

    def _check_supported(self) -> None:
        if (kind := self._settings["booster"]) != "gbtree":
            raise self.refusal(
                f'booster="{kind}"' + " (DART)" * (kind == "dart"),
                'Train it with booster="gbtree".',
            )
        if callable(getattr(self.estimator, "objective", None)):
            raise self.refusal("a custom objective", "Train it with a built-in one.")
        if self._settings["sampling_method"] != "uniform":
            raise self.refusal(
                'sampling_method="gradient_based"',
                'Train it with sampling_method="uniform".',
            )

    def read(self, targets: Array, weights: Array) -> Ensemble:
        self._check_supported()
        declared = Shrinkage(
            self._number("eta") / self._number("num_parallel_tree"),
            self._number("lambda"),
            self._number("alpha"),
        )
        is_newton = isinstance(self._objective(declared.l1)[1], Newton)
        nodes = list(self._nodes.values())
        rates, (_, l2, l1), is_bounded = recover(
            nodes, declared, self._number("max_delta_step"), refitted=not is_newton
        )
        loss, rule = self._objective(l1)
        least = self._number("min_child_weight")
        trees = [
            Tree(
                position,
                tree.output,
                tree.values,
                rate,
                # A root that is too light to split may be too light to get a value.
                np.inf if tree.curvatures[0] < least and not tree.values.any() else l2,
                curvatures=tree.curvatures * tree.is_leaf,
            )
            for position, (tree, rate) in enumerate(zip(nodes, rates, strict=True))
        ]
        start = np.atleast_1d(json.loads(self._settings["base_score"])).astype(float)
        if isinstance(loss, losses.Softmax):
            start = start * np.ones(int(self._settings["num_class"]))
        else:  # before version 3.1, all outputs share one
            start = loss.link(start[[min(self.output_index or 0, len(start) - 1)]])
        by_round = groupby(trees, lambda tree: nodes[tree.position].round)
        rounds = [list(group) for _, group in by_round]
        ensemble = Ensemble(rounds, loss, rule, start, self._number("subsample"))
        if is_newton and "1" in self._settings["monotone_constraints"]:
            ensemble.ignored.append("the monotonic constraints")
        elif is_newton and is_bounded:
            ensemble.ignored.append("the bounds on the leaves")
        if not self._settings["metrics"] and ensemble.inclusion == 1:
            ensemble.inclusion = self._share_drawn(ensemble, targets, weights)
        return ensemble

    def boosted_trees(self, training: Training) -> BoostedTrees:
        booster = super().boosted_trees(training)
        if not booster.doubt or self._settings["metrics"]:
            return booster
        advice = (
            " If they are right, the cause is that a model loaded from a file has lost "
            "its settings. Give them back with set_params, or a Booster's set_param."
        )
        return replace(booster, doubt=booster.doubt + advice)

    def _share_drawn(self, ensemble: Ensemble, targets: Array, weights: Array) -> float:
        """Estimate `subsample`, which a model loses when it is saved to a file."""
        y = ensemble.labels(targets)
        start = ensemble.start[:, None] + np.zeros_like(y)
        curvatures = ensemble.loss.derivatives(start, y).curvature[0]
        stored = np.asarray(ensemble.rounds[0][0].curvatures).sum()
        share = stored / (curvatures @ self.row_weights(targets, weights))
        return share if share < 0.9999 else 1.0

    def intercepts(
        self, history: History, targets: Array, weights: Array
    ) -> list[Intercept]:
        # After loading, any fitted intercept looks like one that was given.
        if (
            self._settings.get("boost_from_average") == "0"
            and self._settings["metrics"]
        ):
            return []
        loss, start = history.ensemble.loss, history.ensemble.start
        rows = loss, history.y, history.weights
        if isinstance(loss, losses.Pinball):
            return [from_quantile(*rows, loss.quantile, start)]
        if isinstance(loss, losses.Softmax):
            # Before version 3.1 it starts every class from one constant.
            return [centred(from_mean(*rows))] * ("," in self._settings["base_score"])
        # The rule depends on the objective, the version and `scale_pos_weight`.
        unscaled = from_mean(loss, history.y, weights)
        return [from_mean(*rows), from_newton_step(*rows), unscaled]
