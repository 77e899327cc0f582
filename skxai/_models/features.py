"""Rows as one layer of any model sees them."""

from collections.abc import Callable
from functools import partial

from sklearn.neural_network import MLPClassifier, MLPRegressor

from .._utils.typing import Matrix, Rows
from .base import Model, check_layer
from .dense import DenseNetwork
from .gradients.smoothed import embed_table
from .wrappers import is_net


def layer_features(model: Model, inputs: Rows, layer: str) -> Callable[[Rows], Matrix]:
    """Return the map from inputs to their values at `layer`, given training inputs."""
    estimator = model.estimator
    if is_net(estimator):
        from .gradients.autograd import NetGradients
        from .net import NetModel

        assert isinstance(model, NetModel)
        return NetGradients(model, inputs, layer).features
    if isinstance(estimator, MLPClassifier | MLPRegressor):
        network = DenseNetwork.of_mlp(estimator)
        return partial(_hidden, model, network, network.depth(layer, model.name))
    check_layer(layer, [], model.name)
    return embed_table(model, inputs).encode


def _hidden(model: Model, network: DenseNetwork, depth: int, inputs: Rows) -> Matrix:
    return network.forward(model.numeric(inputs))[depth]
