"""Rows as one layer of any model sees them, with exact gradients or estimated ones."""

from collections.abc import Callable

from .._utils.typing import Matrix, Rows
from .base import Model, check_layer
from .capabilities import HasFeatures, HasInputGradients
from .gradients import GradientSource
from .gradients.smoothed import SmoothedGradients, embed_table


def layer_features(model: Model, inputs: Rows, layer: str) -> Callable[[Rows], Matrix]:
    """Return the map from inputs to their values at `layer`, given training inputs."""
    if isinstance(model, HasFeatures):
        return model.features(inputs, layer)
    check_layer(layer, [], model.name)
    return embed_table(model, inputs).encode


def gradient_source(
    model: Model, inputs: Rows, layer: str, seed: int
) -> GradientSource:
    """Choose the most exact way to differentiate `model`, given its training inputs."""
    exact = isinstance(model, HasInputGradients) and model.input_gradients(
        inputs, layer
    )
    return exact or SmoothedGradients(model, inputs, layer, seed)
