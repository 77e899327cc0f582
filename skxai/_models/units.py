"""The units in which to compare rows, given what made their columns."""

import numpy as np
from scipy import sparse
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.preprocessing import Normalizer
from sklearn.svm import SVC, SVR, NuSVC, NuSVR

from .._utils.rows import dense, is_frame, n_rows, take
from .._utils.scaling import column_units, surely_share_a_unit, typical_differences
from .._utils.sklearn_private import StrOptions
from .._utils.typing import Array, Estimator, Matrix, Rows
from .base import Model
from .capabilities import HasFeatures
from .copying import thaw
from .gradients.smoothed import is_tree_model
from .gradients.table import TableEmbedding
from .transformer import is_transformer

#: The constraint on an explainer's `scale`.
SCALE_OPTIONS = ["boolean", StrOptions({"auto"})]
# The transformers in these modules give columns that share a unit.
_EMBEDDINGS = (
    "sklearn.cluster._kmeans",
    "sklearn.cross_decomposition",
    "sklearn.decomposition",
    "sklearn.discriminant_analysis",
    "sklearn.feature_extraction.text",
    "sklearn.kernel_approximation",
    "sklearn.manifold",
    "sklearn.neighbors",
    "sklearn.random_projection",
    "umap",
)
_MIN_PIXELS = 16


def feature_units(
    features: Matrix,
    inputs: Rows,
    model: Model | None,
    layer: str,
    scale: bool | str,
    gamma: float | str,
) -> Array | None:
    """Return what to divide the columns of `features` by, or None to leave them.

    They are rows at a `layer` of `model`, or as they are. `inputs` are the same
    rows, as the model's last step or the explainer received them.
    `scale` and `gamma` are the explainer's parameters.
    """
    if scale != "auto":
        return column_units(features, standardise=True) if scale else None
    units = _auto_units(features, inputs, model, layer)
    # Units near 1 decide little. Kept, they let a given gamma mean what it does in
    # `metrics.mmd` and in scikit-learn's kernels.
    if units is not None and gamma != "auto":
        powers = np.log2(units)
        if np.abs(powers).max() < 2 and abs(powers.mean()) < 1:
            return None
    return units


def _auto_units(
    features: Matrix, inputs: Rows, model: Model | None, layer: str
) -> Array | None:
    row_shape = getattr(inputs, "shape", ())[1:]
    shares_unit = len(row_shape) > 1 and np.prod(row_shape) >= _MIN_PIXELS
    if model is not None:
        final = model.estimator
        last_step = final if is_transformer(final) else [None, *model.steps][-1]
        shares_unit |= _is_embedding(last_step)
        if is_tree_model(final) and not is_transformer(final):
            return _tree_units(features, inputs, shares_unit)
        shares_unit |= _measures_distance(final)
        shares_unit |= _is_hidden(model, layer, features, inputs)
    return None if shares_unit else column_units(features)


def _tree_units(features: Matrix, inputs: Rows, shares_unit: bool) -> Array:
    """Correct a tree's features: its inputs over their typical differences."""
    raw = inputs
    # Reading the table again would be a third of a booster's fit, so it is spared a
    # plain array, and a narrow table with categories or gaps, which is no embedding.
    is_plain = type(raw) is np.ndarray and raw.dtype == float and np.isfinite(raw).all()
    is_table = raw.shape[1] < min(features.shape[1], 2 * _MIN_PIXELS)
    if shares_unit or len(raw.shape) > 2 or not (is_plain or is_table):
        raw = TableEmbedding(inputs).encode(inputs)
    if raw.shape == features.shape and (shares_unit or surely_share_a_unit(raw)):
        units, before = (dense(abs(X).max(axis=0)).ravel() for X in (features, raw))
        units = units / np.where(before > 0, before, 1)
    else:
        units = typical_differences(features)  # which gross outliers do not set
    return np.where(units > 0, units, 1)


def _is_embedding(step: Estimator) -> bool:
    step = thaw(step)
    return isinstance(step, Normalizer) or type(step).__module__.startswith(_EMBEDDINGS)


def _measures_distance(estimator: Estimator) -> bool:
    """Tell whether a model compares rows itself, in the units that it is given."""
    if isinstance(estimator, SVC | SVR | NuSVC | NuSVR):
        return bool(estimator.kernel != "linear")
    return isinstance(
        estimator, GaussianProcessClassifier | GaussianProcessRegressor
    ) or type(estimator).__module__.startswith("sklearn.neighbors")


def _is_hidden(model: Model, layer: str, features: Matrix, inputs: Rows) -> bool:
    """Tell a hidden layer from the input, which ``"last"`` is in a shallow model."""
    if layer == "input" or not isinstance(model, HasFeatures):
        return False
    if not (
        isinstance(inputs, np.ndarray) or is_frame(inputs) or sparse.issparse(inputs)
    ):
        return True
    first = take(inputs, slice(2))
    rows = dense(first).reshape(n_rows(first), -1).astype(np.float64)
    return rows.shape[1] != features.shape[1] or not np.allclose(
        rows, dense(features[: len(rows)])
    )
