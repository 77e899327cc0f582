"""Calling and retraining an `xgboost.Booster`."""

import json
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax

from ..._utils.rows import is_frame
from ..._utils.typing import Array, Rows


def settings_of(booster: Any) -> dict[str, Any]:
    """Gather the entries of a booster's nested configuration."""

    def flattened(settings: dict[str, Any]) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name, value in settings.items():
            flat |= flattened(value) if isinstance(value, dict) else {name: value}
        return flat

    return flattened(json.loads(booster.save_config())["learner"])


def as_matrix(booster: Any, X: Rows, missing: float = np.nan, **fields: Any) -> Any:
    """Return a `DMatrix`. An array's columns get the types that the booster knows."""
    import xgboost

    types = None if is_frame(X) else booster.feature_types
    return xgboost.DMatrix(
        X, missing=missing, feature_types=types, enable_categorical=True, **fields
    )


def predict(booster: Any, X: Rows, missing: float = np.nan, **options: Any) -> Array:
    """Call `Booster.predict`. As for the estimators, an array may replace a frame."""
    matrix = as_matrix(booster, X, missing)
    return booster.predict(matrix, validate_features=is_frame(X), **options)


class XGBoostBooster:
    """A `NativeBooster`."""

    def __init__(self, booster: Any) -> None:
        self.booster, self.n_features = booster.copy(), booster.num_features()
        settings = settings_of(booster)
        kind, self._objective = settings["objective"].partition(":")[::2]
        is_binary = kind == "binary" and settings["num_target"] == "1"
        self.n_classes = int(settings["num_class"]) or 2 * is_binary

    def predict(self, X: Rows) -> Array:
        if self._objective == "softmax":  # which predicts the class alone
            return softmax(predict(self.booster, X, output_margin=True), axis=1)
        outputs = predict(self.booster, X)
        return expit(outputs) if self._objective == "logitraw" else outputs

    def retrained(self, X: Rows, targets: Array, weights: Array | None) -> Self:
        import xgboost

        settings = settings_of(self.booster) | {"validate_parameters": 0}
        # These describe the trained model, or follow from the other settings.
        learned = {"metrics", "name", "num_trees", "updater", "updater_seq"}
        learned |= {"num_feature", "random_state", "specified_updater"}
        if settings.pop("boost_from_average", "1") == "1":
            learned.add("base_score")
        params = {name: settings[name] for name in settings.keys() - learned}
        matrix = as_matrix(self.booster, X, label=targets, weight=weights)
        return type(self)(
            xgboost.train(params, matrix, self.booster.num_boosted_rounds())
        )
