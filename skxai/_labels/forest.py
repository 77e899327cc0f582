"""A second opinion on each row's label, from the rows around it."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

from .._models import Model, adapt
from .._models.capabilities import HasForest
from .._models.compose.replay import as_given
from .._models.features import layer_features
from .._models.links import vote_logits
from .._utils.rows import n_rows, take
from .._utils.typing import Array, Matrix, Rows

_TREES, _ROWS_PER_TREE = 60, 10_000
# Each node holds a number for every class.
_ROWS_TIMES_CLASSES = 10**6
_MAX_CELLS = 2**28
_LARGEST = 1e30  # trees work in single precision


def table_at(model: Model, inputs: Rows, layer: str) -> Matrix | None:
    """Return the rows' values at `layer`, or None if they make no table that fits."""
    if layer == "input" and isinstance(
        inputs, Mapping | list
    ):  # texts, or their tokens
        return None
    try:
        read = layer_features(model, inputs, layer)
        probe = read(take(inputs, slice(16)))
        is_too_large = probe.size / probe.shape[0] * n_rows(inputs) > _MAX_CELLS
        table = None if is_too_large else read(inputs)
    except ValueError:  # such as sequences of several lengths
        return None
    if table is None:
        return None
    if sparse.issparse(table):
        table = sparse.csr_array(table, dtype=np.float32)
        parts = table.indices.astype(np.int32), table.indptr.astype(np.int32)
        return sparse.csr_array((np.nan_to_num(table.data), *parts), table.shape)
    return np.clip(table, -_LARGEST, _LARGEST).astype(np.float32, copy=False)


def class_views(
    table: Matrix, targets: Array, n_classes: int, seed: int
) -> list[Array]:
    """Return fine and coarse logits for each row, by extra trees that never drew it."""
    n_drawn = min(len(targets), _ROWS_PER_TREE, _ROWS_TIMES_CLASSES // n_classes)
    trees = ExtraTreesClassifier(
        _TREES,
        min_samples_leaf=2,
        bootstrap=True,
        max_samples=n_drawn,
        random_state=seed,
    ).fit(table, targets)
    model = adapt(trees, table)[0]
    assert isinstance(model, HasForest)
    forest = model.forest(as_given(model, table, targets, np.ones(len(targets))))
    proba = np.zeros((2, len(targets), n_classes))
    proba[..., trees.classes_] = forest.out_of_bag()
    return list(map(vote_logits, proba))


def smoothed(table: Matrix, values: Array, leaf_rows: int, seed: int) -> Array:
    """Return each row's value by the extra trees that never drew it."""
    n, width = table.shape
    trees = ExtraTreesRegressor(
        _TREES,
        min_samples_leaf=leaf_rows,
        max_features=min(width, max(int(width**0.5), 10)),
        bootstrap=True,
        max_samples=min(n, _ROWS_PER_TREE),
        oob_score=lambda *_: 0,  # its predictions are wanted, and not their score
        random_state=seed,
    )
    return trees.fit(table, values).oob_prediction_
