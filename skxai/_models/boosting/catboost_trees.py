"""The splits of CatBoost's JSON model."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..._utils.typing import Array, Estimator
from .routing import Splits


def exported(estimator: Estimator) -> dict[str, Any]:
    """Return the JSON model, which the library writes only to a file."""
    with TemporaryDirectory() as folder:
        estimator.save_model(str(path := Path(folder, "model.json")), format="json")
        return json.loads(path.read_bytes())


def splits_of(model: dict[str, Any], values: list[Array]) -> list[Splits]:
    """Read each tree's children, columns and thresholds, given its leaves' values."""
    columns, thresholds = _conditions(model["features_info"])
    if "oblivious_trees" in model:
        trees = [_symmetric(tree["splits"] or []) for tree in model["oblivious_trees"]]
    else:
        trees = list(map(_nested, model["trees"], values))
    return [
        Splits(left, right, columns[at], thresholds[at], missing_go_left=at[:0])
        for left, right, at in trees
    ]


def _conditions(info: dict[str, Any]) -> tuple[Array, Array]:
    """List the column and the threshold for each `split_index`."""
    categorical = info.get("categorical_features", [])
    found = [
        (feature["flat_feature_index"], border)
        for feature in info.get("float_features", [])
        for border in feature.get("borders") or ()
    ]
    for feature in categorical:
        found += [(feature["flat_feature_index"], 0)] * len(feature.get("values", ()))
    # A target statistic of several columns is put down to its first category.
    for statistic in info.get("ctrs", []):
        first = categorical[statistic["elements"][0]["cat_feature_index"]]
        found += [(first["flat_feature_index"], 0)] * len(statistic["borders"])
    columns, thresholds = np.reshape(found, (-1, 2)).T
    return columns.astype(np.intp), thresholds


def _symmetric(splits: list[dict[str, Any]]) -> Array:
    """Lay out splits as a heap. Bit d of a leaf's number is its side at depth d."""
    widths = 2 ** np.arange(len(splits))
    depths = np.repeat(np.arange(len(splits)), widths)
    sides_so_far = np.arange(len(depths)) + 1 - widths[depths]
    below = np.array([sides_so_far, sides_so_far + widths[depths]])
    children = np.where(
        depths == len(splits) - 1, ~below, below + 2 * widths[depths] - 1
    )
    conditions = np.array([split["split_index"] for split in splits], np.intp)
    return np.vstack([children, conditions[depths]])


def _nested(tree: dict[str, Any], values: Array) -> Array:
    """Flatten a tree. Its leaves' values tell their numbers, which it does not hold."""
    splits: list[list[int]] = []
    leaves: list[float] = []

    def add(node: dict[str, Any]) -> int:
        if "split" not in node:
            leaves.append(np.ravel(node["value"])[0])
            return -len(leaves)
        splits.append([])
        position = len(splits) - 1
        splits[position] = [
            add(node["left"]),
            add(node["right"]),
            node["split"]["split_index"],
        ]
        return position

    add(tree)
    found = np.array(splits, np.intp).reshape(-1, 3).T
    numbers = np.empty(len(leaves), np.intp)
    numbers[np.argsort(leaves)] = np.argsort(values[:, 0])[: len(leaves)]
    is_leaf = found[:2] < 0
    found[:2][is_leaf] = ~numbers[~found[:2][is_leaf]]
    return found
