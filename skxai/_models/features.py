"""Rows as one layer of any model sees them, with exact gradients or estimated ones."""

from collections.abc import Callable
from contextlib import suppress

from .._utils.typing import Matrix, Rows
from .base import Model, check_layer
from .capabilities import HasFeatures, HasInputGradients
from .gradients import GradientSource
from .gradients.chained import ChainedGradients, NotDifferentiableError
from .gradients.smoothed import SmoothedGradients, embed_table


def layer_features(model: Model, inputs: Rows, layer: str) -> Callable[[Rows], Matrix]:
    """Return the map from inputs to their values at `layer`, given training inputs."""
    if isinstance(model, HasFeatures):
        return model.features(inputs, layer)
    check_layer(layer, [], model.name)
    return embed_table(model, inputs).encode


def gradient_source(
    model: Model, inputs: Rows, layer: str, seed: int, *, by_steps: bool = False
) -> GradientSource:
    """Choose the most exact way to differentiate `model`, given its training inputs.

    With `by_steps`, any but a linear model or a net is only called.
    """
    if isinstance(model, HasInputGradients) and (
        exact := model.input_gradients(inputs, layer)
    ):
        return exact
    check_layer(layer, [], model.name)
    table = embed_table(model, inputs)
    if not by_steps:
        with suppress(NotDifferentiableError):
            return ChainedGradients(model, inputs, table, seed)
    return SmoothedGradients(model, inputs, table, seed)
