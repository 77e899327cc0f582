"""A classifier's features at a layer, and the gradient of log p(y | x) there."""

from ..._utils.typing import Rows
from ..base import Model
from ..dense import dense_network
from ..wrappers import is_net
from .base import Gradients, GradientSource
from .dense import DenseGradients
from .smoothed import SmoothedGradients

__all__ = ["GradientSource", "Gradients", "gradient_source"]


def gradient_source(
    model: Model, inputs: Rows, layer: str, seed: int
) -> GradientSource:
    """Choose the most exact way to differentiate `model`, given its training inputs."""
    if is_net(model.estimator):
        from ..net import NetModel
        from .autograd import NetGradients

        assert isinstance(model, NetModel)
        return NetGradients(model, inputs, layer)
    if network := dense_network(model, inputs):
        return DenseGradients(model, network, layer)
    return SmoothedGradients(model, inputs, layer, seed)
