"""Sending many rows down small trees, a split at a time.

The libraries walk one row at a time, and mispredict every other branch. Comparing a
whole column with a threshold has no branches. It visits every split, but on trees of
up to a hundred leaves it is still several times as fast.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._utils.typing import Array


@dataclass
class Splits:
    """A tree whose rows go left if they are at most the threshold."""

    #: Each split's two children. A leaf is the bitwise complement of its number.
    left: Array
    right: Array
    features: Array
    thresholds: Array
    missing_go_left: Array
    #: For the splits on a category, whether each code goes left. The last entry also
    #: stands for all higher codes.
    categories: dict[int, Array] = field(default_factory=dict)

    @classmethod
    def from_nodes(
        cls, is_leaf: Array, left: Array, right: Array, *rest: Array
    ) -> "Splits":
        """Read a tree in which leaves and splits are numbered together."""
        if is_leaf[0]:
            return cls(left[:0], right[:0], left[:0], left[:0], left[:0])
        left, right = left.astype(int), right.astype(int)
        features, thresholds, missing_go_left = rest
        return cls(
            np.where(is_leaf[left], ~left, left),
            np.where(is_leaf[right], ~right, right),
            features,
            thresholds,
            missing_go_left,
        )


class _Columns(dict[int, Array]):
    """The columns of a matrix, each copied to adjacent memory when first asked for."""

    def __init__(self, X: Array) -> None:
        self._X, self._codes = X, dict[int, Array]()

    def __missing__(self, feature: int) -> Array:
        self[feature] = np.ascontiguousarray(self._X[:, feature])
        return self[feature]

    def codes(self, feature: int) -> Array:
        """Return a column's category codes plus 1, with 0 for a missing one."""
        if feature not in self._codes:
            codes = np.nan_to_num(self[feature], nan=-1).clip(-1, 2**31)
            self._codes[feature] = codes.astype(np.intp) + 1
        return self._codes[feature]


def route(trees: Sequence[Splits], X: Array, leaves: Array) -> None:
    """Fill the (trees, rows) array `leaves`, whose type must be unsigned."""
    columns = _Columns(X)
    for tree, row in zip(trees, leaves, strict=True):
        # The nearest value below a threshold compares alike in the data's precision.
        with np.errstate(over="ignore"):
            near = tree.thresholds.astype(X.dtype)
        near = np.where(near > tree.thresholds, np.nextafter(near, -np.inf), near)
        row[:] = _leaves(tree, near, columns, 0, row.dtype) if len(near) else 0


def _leaves(
    tree: Splits, thresholds: Array, columns: _Columns, node: int, dtype: np.dtype
) -> Array:
    """Return the leaf that each row would reach, if it started from `node`."""
    if node < 0:
        return np.array([~node], dtype)
    chosen, other = (
        _leaves(tree, thresholds, columns, int(side[node]), dtype)
        for side in (tree.left, tree.right)
    )
    feature = int(tree.features[node])
    if node in tree.categories:
        goes_left = np.r_[bool(tree.missing_go_left[node]), tree.categories[node]]
        is_chosen = goes_left.take(columns.codes(feature), mode="clip")
    elif tree.missing_go_left[node]:  # NaN fails every comparison
        is_chosen, chosen, other = columns[feature] > thresholds[node], other, chosen
    else:
        is_chosen = columns[feature] <= thresholds[node]
    # A select without branches. The difference may wrap around, and the sum wraps back.
    result = is_chosen.view(np.uint8) * (chosen - other)
    result += other
    return result


def from_bits(words: Array) -> Array:
    """Turn a set of categories in 32-bit words into an entry of `Splits.categories`."""
    bits = np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little")
    return np.append(bits > 0, False)


def frame_values(frame: Any, categories: Iterable[Any]) -> Array:
    """Return a pandas frame as numbers, given its categorical columns' known levels."""
    X, levels = np.empty(frame.shape, order="F"), iter(categories)
    for j, (_, column) in enumerate(frame.items()):
        if column.dtype == "category":
            codes = column.cat.set_categories(next(levels)).cat.codes
            column = codes.where(codes >= 0)
        X[:, j] = column.to_numpy(float, na_value=np.nan)
    return X
