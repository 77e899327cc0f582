"""LightGBM, read through its model text."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.utils import compute_sample_weight

from ..._utils.blocks import runs
from ..._utils.optional import is_instance
from ..._utils.typing import Array, Estimator, Rows
from ..compose.recording import seeded
from ..gradients.branches import Branches
from . import losses
from .base import BoosterModel
from .ensemble import Ensemble, History
from .intercepts import Intercept, from_mean, from_quantile
from .lightgbm_native import Fields, LightGBMBooster, categorical_features, read_text
from .native import WrappedBooster
from .newton import Newton
from .quantiles import Quantile
from .rounds import LeafRule, Tree
from .routing import Splits, frame_values, from_bits


class LightGBMModel(BoosterModel):
    """LightGBM's scikit-learn estimators, and a wrapped `Booster`."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        is_native = isinstance(getattr(estimator, "native", None), LightGBMBooster)
        return is_native or is_instance(estimator, "lightgbm.LGBMModel")

    @property
    def _booster(self) -> Any:
        if isinstance(self.estimator, WrappedBooster):
            return self.estimator.native.booster
        return self.estimator.booster_

    @cached_property
    def _text(self) -> tuple[Fields, list[Fields]]:
        return read_text(self._booster)

    @property
    def _settings(self) -> Fields:
        return self._text[0]

    def _number(self, name: str) -> float:
        return float(self._settings[name])

    @property
    def _is_one_vs_rest(self) -> bool:
        return self._settings["objective"] == "multiclassova"

    def categorical_columns(self, n_columns: int) -> Array:
        return np.isin(np.arange(n_columns), categorical_features(self._settings))

    @property
    def stopped_early(self) -> bool:
        return self._booster.best_iteration > 0

    def _train_estimator(
        self, inputs: Rows, labels: Array, seed: int, **params: Any
    ) -> Estimator:
        twin = seeded(self.estimator, seed)
        if self.estimator.best_iteration_:
            stops = [
                name
                for name in twin.get_params()
                if re.match("early_stop|n_iter_no", name)
            ]
            twin.set_params(
                n_estimators=self.estimator.best_iteration_, **dict.fromkeys(stops)
            )
        # They may have been named to `fit`, which the estimator does not remember.
        categorical = categorical_features(self._settings) or "auto"
        return twin.fit(inputs, labels, categorical_feature=categorical, **params)

    def _apply(self, inputs: Rows) -> Array:
        threads = int(self._settings["num_threads"])
        return self._booster.predict(inputs, pred_leaf=True, num_threads=threads)

    def _splits(self) -> list[Splits] | None:
        if self._number("zero_as_missing"):
            return None
        return [_splits(fields) for fields in self._text[1]]

    def branches(self) -> Branches | None:
        settings, trees = self._text
        if self._number("linear_tree") or self._is_one_vs_rest or not trees:
            return None
        n_outputs = int(settings["num_tree_per_iteration"])
        scale = self._number("sigmoid") if settings["objective"] == "binary" else 1
        if "average_output" in settings:
            scale *= n_outputs / len(trees)
        values = [_numbers(fields, "leaf_value") for fields in trees]
        return self._branches(list(map(_splits, trees)), values, n_outputs, scale)

    def _compared(self, inputs: Rows) -> Array | None:
        if isinstance(inputs, np.ndarray):
            return inputs if inputs.dtype == float else inputs.astype(np.float32)
        if not is_instance(inputs, "pandas.DataFrame"):
            return None
        return frame_values(inputs, self._booster.pandas_categorical or ())

    def _dataset_weights(self, targets: Array, weights: Array) -> Array:
        """Return the weights that the library was handed, which fit its intercept."""
        if self._settings["objective"] == "mape":
            weights = weights / np.maximum(abs(targets), 1)
        by_class = getattr(self.estimator, "class_weight", None)
        if by_class is None:
            return weights
        return weights * compute_sample_weight(by_class, self.decode(targets))

    def row_weights(self, targets: Array, weights: Array) -> Array:
        weights = self._dataset_weights(targets, weights)
        if self._settings["objective"] != "binary":
            return weights
        by_class = np.array([1, self._number("scale_pos_weight")])
        if self._number("is_unbalance"):
            counts = np.bincount(targets > 0, minlength=2)
            by_class *= counts.max() / np.maximum(counts, 1)
        return weights * by_class[(targets > 0).astype(int)]

    def _objective(self) -> tuple[losses.Loss, LeafRule]:
        number = self._number
        newton = Newton(number("lambda_l1"), max(number("max_delta_step"), 0) or np.inf)
        match self._settings["objective"]:
            case "regression":
                return losses.SquaredError(), newton
            case "binary" | "multiclassova":
                return losses.Logistic(number("sigmoid")), newton
            case "cross_entropy":
                return losses.Logistic(), newton
            case "multiclass":
                n_classes = number("num_class")
                return losses.Softmax(n_classes / (n_classes - 1)), newton
            case "poisson":
                return losses.Tweedie(
                    1, np.exp(number("poisson_max_delta_step"))
                ), newton
            case "gamma":
                return losses.Tweedie(2), newton
            case "tweedie":
                return losses.Tweedie(number("tweedie_variance_power")), newton
            case "huber":
                return losses.Huber(number("alpha")), replace(
                    newton, unit_curvature=True
                )
            case "fair":
                return losses.Fair(number("fair_c")), newton
            case "regression_l1" | "mape":
                return losses.Pinball(0.5, scale=2), Quantile(0.5)
            case "quantile":
                return losses.Pinball(number("alpha")), Quantile(number("alpha"))
            case name:
                raise self.refusal(
                    "a custom objective"
                    if name == "custom"
                    else f"the objective {name}",
                    "Train it with a built-in regression or classification objective.",
                )

    def _check_supported(self) -> None:
        if (kind := self._settings["boosting"]) != "gbdt":
            raise self.refusal(
                f'boosting_type="{kind}"' + " (DART)" * (kind == "dart"),
                'Train it with boosting_type="gbdt".',
            )
        if self._number("linear_tree"):
            raise self.refusal("linear trees", "Train it with linear_tree=False.")
        if self._number("reg_sqrt"):
            raise self.refusal(
                "reg_sqrt", "Train it on the labels' square roots instead."
            )
        weighs = self._number("is_unbalance") or self._number("scale_pos_weight") != 1
        if weighs and self._settings["objective"] == "multiclassova":
            raise self.refusal(
                "multiclassova and is_unbalance or scale_pos_weight",
                "Train it with class_weight instead.",
            )

    def read(self, targets: Array, weights: Array) -> Ensemble:
        self._check_supported()
        loss, rule = self._objective()
        n_outputs = int(self._settings["num_tree_per_iteration"])
        trees = [
            self._tree(fields, position, position % n_outputs)
            for position, fields in enumerate(self._text[1])
        ]
        rounds = [trees[run] for run in runs(len(trees), n_outputs)]
        ensemble = Ensemble(rounds, loss, rule, np.zeros(n_outputs))
        self._read_sampling(ensemble)
        if isinstance(rule, Newton):
            ensemble.ignored += [
                phrase
                for phrase, is_set in {
                    "the monotonic constraints": "1"
                    in self._settings["monotone_constraints"],
                    "path_smooth": self._number("path_smooth"),
                    "the rounding of gradients": self._number("use_quantized_grad"),
                }.items()
                if is_set
            ]
        if self._number("boost_from_average") and rounds:
            self._unfold_intercept(ensemble, targets, weights)
        return ensemble

    def _tree(self, fields: Fields, position: int, output: int) -> Tree:
        values, rate = _numbers(fields, "leaf_value"), float(fields["shrinkage"])
        if len(values) == 1:  # it found no split, and adds only the intercept
            return Tree(position, output, values, self._number("learning_rate"), np.inf)
        l2 = np.full(len(values), self._number("lambda_l2"))
        if fields["num_cat"] != "0":
            # A split that sends several categories each way adds its own penalty.
            features = _numbers(fields, "split_feature").astype(int)
            is_many = self._n_bins[features] > self._number("max_cat_to_onehot")
            is_many &= _numbers(fields, "decision_type") % 2 == 1
            children = np.r_[
                _numbers(fields, "left_child")[is_many],
                _numbers(fields, "right_child")[is_many],
            ].astype(int)
            l2[~children[children < 0]] += self._number("cat_l2")
        counts, curvatures = (
            _numbers(fields, "leaf_count"),
            _numbers(fields, "leaf_weight"),
        )
        tree = Tree(position, output, values, rate, l2, counts)
        # In these two cases the stored curvatures are not those of the loss.
        if self._settings["objective"] != "mape" and not self._number(
            "use_quantized_grad"
        ):
            tree.curvatures = curvatures
        return tree

    @cached_property
    def _n_bins(self) -> Array:
        """The number of bins of each categorical feature."""
        return np.char.count(self._settings["feature_infos"].split(), ":") + 1

    def _read_sampling(self, ensemble: Ensemble) -> None:
        number = self._number
        if self._settings["data_sample_strategy"] == "goss":
            # It reweighs the rows that it draws, and draws none in its first rounds.
            ensemble.provable = slice(int(1 / number("learning_rate")))
        elif number("bagging_freq") > 0:
            by_class = [number(f"{side}_bagging_fraction") for side in ("neg", "pos")]
            is_by_class = min(by_class) < 1 and self._settings["objective"] == "binary"
            ensemble.inclusion = (
                np.array(by_class) if is_by_class else number("bagging_fraction")
            )

    def _unfold_intercept(
        self, ensemble: Ensemble, targets: Array, weights: Array
    ) -> None:
        """Take the intercept out of the first trees, which hide their rate for it."""
        first = ensemble.rounds[0]
        if isinstance(ensemble.rule, Quantile):
            # Their values depend on how the intercept's quantile was interpolated.
            ensemble.provable = slice(1, ensemble.provable.stop)
        ensemble.start = self._intercept(ensemble, targets, weights).values
        rates = {trees[0].rate for trees in ensemble.rounds[1:]}
        for tree in first:
            tree.values = tree.values - ensemble.start[tree.output]
            tree.rate = self._number("learning_rate")
        if len(rates) > 1:  # a schedule, of which the first rate was not kept
            ensemble.provable = slice(1, ensemble.provable.stop)
            for tree in first:
                tree.rate = ensemble.rounds[1][0].rate

    def _intercept(
        self, ensemble: Ensemble, targets: Array, weights: Array
    ) -> Intercept:
        y = ensemble.labels(targets)
        rows = ensemble.loss, y, self._dataset_weights(targets, weights)
        if isinstance(ensemble.rule, Quantile):
            return from_quantile(*rows, ensemble.rule.quantile)
        return from_mean(*rows)

    def intercepts(
        self, history: History, targets: Array, weights: Array
    ) -> list[Intercept]:
        if not self._number("boost_from_average"):
            return []
        return [self._intercept(history.ensemble, targets, weights)]


def _splits(fields: Fields) -> Splits:
    left, right, features, kinds = (
        _numbers(fields, name).astype(int)
        for name in ("left_child", "right_child", "split_feature", "decision_type")
    )
    thresholds = _numbers(fields, "threshold")
    # A split that met no missing value in training takes one for 0.
    missing_go_left = np.where(kinds >> 2, kinds & 2, thresholds >= 0)
    splits = Splits(left, right, features, thresholds, missing_go_left)
    if fields["num_cat"] != "0":
        words = _numbers(fields, "cat_threshold")
        sets = np.split(words, _numbers(fields, "cat_boundaries").astype(int)[1:])
        for node in np.flatnonzero(kinds & 1).tolist():
            splits.categories[node] = from_bits(sets[int(thresholds[node])])
            splits.missing_go_left[node] = False
    return splits


def _numbers(fields: Fields, name: str) -> Array:
    return np.array(fields[name].split(), dtype=float)
