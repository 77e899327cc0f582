"""Calling and retraining a `lightgbm.Booster`."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from ..._utils.typing import Array, Rows

Fields = dict[str, str]


def read_text(booster: Any) -> tuple[Fields, list[Fields]]:
    """Return a booster's settings, and the fields of each tree that `predict` uses."""
    body, _, tail = booster.model_to_string().partition("end of trees")
    head, *trees = (
        dict(line.partition("=")[::2] for line in block.splitlines())
        for block in body.split("\nTree=")
    )
    return head | dict(re.findall(r"^\[(\w+): (.*)\]$", tail, re.MULTILINE)), trees


def categorical_features(settings: Fields) -> list[int]:
    """List the features that have categories, where the others have a range."""
    infos = enumerate(settings["feature_infos"].split())
    return [j for j, info in infos if info[0] != "[" and info != "none"]


class LightGBMBooster:
    """A `NativeBooster`."""

    def __init__(self, booster: Any) -> None:
        # Unlike `deepcopy`, this ends at the best iteration, as `predict` does.
        self.booster = type(booster)(model_str=booster.model_to_string())
        self.n_features = booster.num_feature()
        self._settings, _ = read_text(booster)
        n_outputs = booster.num_model_per_iteration()
        is_binary = self._settings["objective"] == "binary"
        self.n_classes = n_outputs if n_outputs > 1 else 2 * is_binary

    def predict(self, X: Rows) -> Array:
        return self.booster.predict(X)

    def retrained(self, X: Rows, targets: Array, weights: Array | None) -> Self:
        import lightgbm

        # Before version 4.7, only a booster read from a file gets its parameters back.
        with TemporaryDirectory() as folder:
            self.booster.save_model(path := Path(folder, "model.txt"), num_iteration=1)
            stored = lightgbm.Booster(model_file=path).params
        params = stored | {
            "num_iterations": self.booster.current_iteration(),
            "early_stopping_round": 0,
            "verbosity": -1,
        }
        params.pop("categorical_feature", None)
        categorical = categorical_features(self._settings)
        data = lightgbm.Dataset(
            X, targets, weight=weights, categorical_feature=categorical
        )
        return type(self)(lightgbm.train(params, data))
