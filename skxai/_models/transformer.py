"""A fitted transformer in a model's place: rows are compared in its output."""

from collections.abc import Callable
from functools import partial

from sklearn.base import is_classifier, is_regressor

from .._utils.rows import as_rows
from .._utils.typing import Estimator, Matrix, Rows
from .base import Model, check_layer
from .gradients.table import mixed_features


def is_transformer(estimator: Estimator) -> bool:
    """Tell whether `estimator` transforms, and is no classifier or regressor."""
    return hasattr(estimator, "transform") and not (
        is_classifier(estimator) or is_regressor(estimator)
    )


def transformer_features(
    model: Model, inputs: Rows, layer: str
) -> Callable[[Rows], Matrix]:
    """Return the map from inputs to the transformer's output, given training inputs."""
    check_layer(layer, [], model.name)
    encode = mixed_features(as_rows(model.estimator.transform(inputs)))
    return partial(_transform, model.estimator, encode)


def _transform(
    transformer: Estimator, encode: Callable[[Rows], Matrix], inputs: Rows
) -> Matrix:
    return encode(as_rows(transformer.transform(inputs)))
