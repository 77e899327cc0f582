"""Telling class labels from a regression target, which a Pipeline also passes on."""

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_array, column_or_1d

from .._models.targets import as_labels
from .._utils.rows import spaced
from .._utils.tables import is_missing
from .._utils.typing import Array, Matrix, Rows

# This many whole numbers are always classes.
_FEW_VALUES = 20
_QUERIES, _NEIGHBORS = 1000, 3


def check_labels(y: Rows, output_index: int | None) -> Array:
    """Return `y`, or its chosen column, as a vector with no missing value."""
    labels = as_labels(y)
    if labels.ndim > 1:
        if output_index is None or output_index >= labels.shape[1]:
            raise ValueError(
                f"y has {labels.shape[1]} columns. Choose one with output_index, from "
                f"0 to {labels.shape[1] - 1}."
            )
        labels = labels[:, output_index]
    if labels.dtype == object and any(map(is_missing, set(labels.ravel().tolist()))):
        raise ValueError("y has missing values. Leave those rows out.")
    return column_or_1d(
        check_array(labels, ensure_2d=False, dtype=None, input_name="y")
    )


def is_quantity(y: Array, rows: Array, points: Matrix) -> bool:
    """Tell whether `y` measures something, given the `points` of some of its `rows`.

    Many whole numbers can be either. A row's neighbours share its class, and their
    other classes' numbers are arbitrary. A quantity's are close, but seldom equal.
    """
    if y.dtype.kind not in "fiu":
        return False
    values, ranks, counts = np.unique(y, return_inverse=True, return_counts=True)
    if (values % 1).any():
        return True
    if len(values) <= _FEW_VALUES:
        return False

    queries = spaced(len(rows), _QUERIES)
    search = NearestNeighbors(n_neighbors=_NEIGHBORS + 1, algorithm="brute").fit(points)
    found = search.kneighbors(points[queries], return_distance=False)
    is_other = found != queries[:, None]
    own, near = (
        ranks[rows[queries]].repeat(is_other.sum(axis=1)),
        ranks[rows[found[is_other]]],
    )
    # Each value counts alike, or a common one such as 0 would look like a class.
    weights, gaps = 1 / counts[own], np.abs(own - near)
    same, adjacent = weights @ (gaps == 0), weights @ (gaps == 1)
    if same > 1.5 * adjacent + 0.05 * weights.sum():
        return False
    pairs = np.array([own, near])[:, gaps > 0]
    is_ordered = np.ptp(pairs, axis=1).all() if pairs.size else False
    if is_ordered and np.corrcoef(pairs)[0, 1] > max(0.3, 4 / np.sqrt(pairs.shape[1])):
        return True
    # The rows do not tell. A quantity has rare values, and a class has several rows.
    return bool(len(values) > len(y) / 5 and (counts == 1).mean() > 0.1)
