"""Per-row gradients of a network's parameters, layer by layer and factored."""

from ..._utils.typing import Rows
from ..base import Model
from ..wrappers import is_net
from .base import LayerChoice, Network, Pass
from .blocks import Lookup, Outer, prefers_factors
from .dense import NumpyNetwork, is_numpy_network

__all__ = [
    "LayerChoice",
    "Lookup",
    "Network",
    "Outer",
    "Pass",
    "is_network",
    "network",
    "prefers_factors",
]


def is_network(model: Model) -> bool:
    """Tell whether `network` can take the model."""
    return is_net(model.estimator) or is_numpy_network(model.estimator)


def network(model: Model, inputs: Rows, layers: LayerChoice) -> Network:
    """Return the source of gradients for some `layers` of a model."""
    if is_net(model.estimator):
        from ..net import NetModel
        from .autograd import TorchNetwork

        assert isinstance(model, NetModel)
        return TorchNetwork(model, inputs, layers)
    return NumpyNetwork(model, inputs, layers)
