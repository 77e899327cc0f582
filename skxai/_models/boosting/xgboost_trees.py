"""The trees of XGBoost's JSON model, and the settings that they reveal.

The settings that a model declares may be wrong: a callback can change the learning
rate, and a model loaded from a file has the defaults. But a node's step w and
curvature H give its gradient, -w (H + l2) - l1 sign(w), which must be the sum of its
children's. A leaf's step is stored times the rate. That fixes all three settings.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from ..._utils.typing import Array
from .routing import Splits

_TOLERANCE = 1e-4


class Shrinkage(NamedTuple):
    """The learning rate and the two penalties."""

    rate: float
    l2: float
    l1: float


class Nodes:
    """The arrays of one tree."""

    def __init__(self, tree: dict[str, Any], round_: int, output: int) -> None:
        self._tree, self.round, self.output = tree, round_, output
        self._left = np.array(tree["left_children"])
        self._right = np.array(tree["right_children"])
        # Pruning leaves nodes behind that no parent points to.
        is_reached = np.zeros(len(self._left), dtype=bool)
        is_reached[np.r_[0, self._left, self._right].clip(0)] = True
        self.is_leaf = is_reached & (self._left < 0)
        self._conditions = np.array(tree["split_conditions"], np.float32)
        self.values = np.where(self.is_leaf, self._conditions, 0).astype(float)
        self.curvatures = np.array(tree["sum_hessian"])

    def splits(self) -> Splits:
        """Return the splits, for `route`."""
        splits = Splits.from_nodes(
            self.is_leaf,
            self._left,
            self._right,
            np.array(self._tree["split_indices"]),
            np.nextafter(self._conditions, -np.inf),  # it goes left only when below
            np.array(self._tree["default_left"]),
        )
        sets = np.split(self._tree["categories"], self._tree["categories_segments"][1:])
        for node, right in zip(self._tree["categories_nodes"], sets, strict=False):
            splits.categories[node] = ~np.isin(np.arange(right.max() + 2), right)
        return splits

    def families(self, *, refitted: bool) -> Array:
        """Return the steps and curvatures of the nodes with two leaves, and theirs.

        The shape is (2, 3, nodes). A `refitted` leaf's value is no longer its step.
        """
        left, right = self._left, self._right
        parents = np.flatnonzero((left > 0) & self.is_leaf[left] & self.is_leaf[right])
        members = np.array([parents, left[parents], right[parents]])
        steps = np.array(self._tree["base_weights"])
        if not refitted:
            steps[self.is_leaf] = self.values[self.is_leaf]
        families = np.array([steps[members], self.curvatures[members]])
        return families[..., steps[members].all(axis=0)]


def recover(
    trees: list[Nodes], declared: Shrinkage, max_step: float, *, refitted: bool
) -> tuple[list[float], Shrinkage, bool]:
    """Return each tree's rate, the settings, and whether some leaves were bounded."""
    families = [tree.families(refitted=refitted) for tree in trees]
    if max_step:
        limits = 0.999 * max_step * np.array([1, declared.rate, declared.rate])[:, None]
        families = [f[..., (abs(f[0]) < limits).all(axis=0)] for f in families]
    pooled = np.concatenate(families, axis=2)
    if not pooled.size or _balanced(pooled, declared).mean() > 0.98:
        return [declared.rate] * len(trees), declared, False

    own = [declared._replace(rate=_rate(family, declared)) for family in families]
    # A tree's one family fits some rate whatever the penalties, so it is no evidence.
    checks = [
        _balanced(f, s) for f, s in zip(families, own, strict=True) if f.shape[2] > 1
    ]
    if checks and np.concatenate(checks).mean() > 0.98:
        return [settings.rate for settings in own], declared, False

    found = _fit(pooled[..., :2000], declared)
    share = _balanced(pooled, found).mean()
    settings = found if share > 0.3 else declared
    return [settings.rate] * len(trees), settings, bool(0.3 < share < 0.98)


def _imbalances(families: Array, settings: Shrinkage) -> Array:
    """Return how far parents' gradients are from the sums of their leaves'."""
    (steps, curvatures), (rate, l2, l1) = families, settings
    steps = steps / np.array([1, rate, rate])[:, None]
    parent, left, right = gradients = steps * (curvatures + l2) + l1 * np.sign(steps)
    return (parent - left - right) / abs(gradients).sum(axis=0)


def _balanced(families: Array, settings: Shrinkage) -> Array:
    return abs(_imbalances(families, settings)) < _TOLERANCE


def _rate(families: Array, settings: Shrinkage) -> float:
    """Return the rate that balances one tree's families under these penalties."""
    steps, curvatures = families
    parent, left, right = steps * (curvatures + settings.l2)
    parent = parent + settings.l1 * ([1, -1, -1] @ np.sign(steps))
    rate = (left + right) @ parent / (parent @ parent) if parent.any() else 0
    return float(rate) if rate > 0 else settings.rate


def _fit(families: Array, start: Shrinkage) -> Shrinkage:
    found = np.array(start._replace(rate=_rate(families, start)))
    for loss in ("linear", "cauchy"):  # the second passes over leaves that were bounded
        found = least_squares(
            lambda settings: _imbalances(families, Shrinkage(*settings)),
            np.maximum(found, 1e-3),
            bounds=(0, np.inf),
            loss=loss,
            f_scale=_TOLERANCE,
            x_scale="jac",
            xtol=1e-12,
            ftol=1e-12,
            gtol=1e-14,
        ).x
    return Shrinkage(*found.tolist())


def levels_of(model: dict[str, Any]) -> list[list[Any]]:
    """List the levels of each categorical column of the frame that trained a model."""
    levels = []
    for column in model.get("cats", {}).get("enc", ()):
        values, offsets = column["values"], column.get("offsets")
        if values and offsets:
            text = np.array(values).astype(np.uint8).tobytes()
            values = [text[a:b].decode(errors="replace") for a, b in pairwise(offsets)]
        levels += [values] * bool(values)
    return levels
