"""Linear classifiers and scikit-learn's MLPs as stacks of affine layers."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, log_expit, softmax

from ..._utils.sklearn_private import ACTIVATIONS, DERIVATIVES
from ..._utils.typing import Array, Matrix, Rows
from ..base import Model, check_layer
from ..gradients import Gradients
from ..gradients.base import Response
from ..links import per_class, softmax_pullback


@dataclass(frozen=True)
class DenseNetwork:
    """A stack of affine layers. A linear model is a stack of one."""

    weights: list[Array]
    biases: list[Array]
    activation: str = "identity"
    #: Whether probabilities are normalised sigmoids of the outputs, not their softmax.
    one_vs_rest: bool = False

    @property
    def hidden(self) -> list[str]:
        """The names of the hidden layers."""
        return [f"hidden_{depth}" for depth in range(1, len(self.weights))]

    def depth(self, layer: str, model_name: str) -> int:
        """Return the position of a named layer in the result of `forward`."""
        check_layer(layer, self.hidden, model_name)
        return (
            len(self.hidden)
            if layer == "last"
            else ["input", *self.hidden].index(layer)
        )

    def only(self, output: int) -> "DenseNetwork":
        """Drop all outputs but one."""
        return replace(
            self,
            weights=[*self.weights[:-1], self.weights[-1][:, [output]]],
            biases=[*self.biases[:-1], self.biases[-1][[output]]],
        )

    def forward(self, X: Matrix) -> list[Matrix]:
        """Return the input of each layer, then the outputs."""
        values = [X]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            if len(values) > 1:
                ACTIVATIONS[self.activation](values[-1])
            values.append(values[-1] @ weight + bias)
        return values

    def backward(self, values: list[Matrix], delta: Array, depth: int) -> Array:
        """Carry a gradient by the outputs back to the output of layer `depth`."""
        for index in range(len(self.weights) - 1, depth, -1):
            delta = delta @ self.weights[index].T
            DERIVATIVES[self.activation](values[index], delta)
        return delta

    def proba(self, outputs: Array) -> Array:
        """Turn outputs into class probabilities."""
        logits = log_expit(outputs) if self.one_vs_rest else per_class(outputs)
        return softmax(logits, axis=1)


def with_own_link(model: Model, network: DenseNetwork) -> DenseNetwork | None:
    """Return the chosen output's network, if it gives the classifier's probabilities.

    Which link a model uses depends on its class, its options and the version of
    scikit-learn, so its own probabilities decide.
    """
    if model.n_outputs > 1:
        network = network.only(model.output_index or 0)
    outputs = network.forward(model.numeric(model.probe))[-1]
    proba = model.proba(model.probe)
    links = [network, replace(network, one_vs_rest=True)][: outputs.shape[1]]
    best = min(links, key=lambda link: abs(link.proba(outputs) - proba).max())
    return best if np.allclose(best.proba(outputs), proba, atol=1e-3) else None


def exact_gradients(
    model: Model, network: DenseNetwork, layer: str
) -> "DenseGradients | None":
    """Return the gradients of `network`, if it is proved to be the classifier."""
    linked = with_own_link(model, network)
    return DenseGradients(model, linked, layer) if linked else None


class DenseGradients:
    """Backpropagation in NumPy. The hidden layers are ``"hidden_1"`` and so on."""

    def __init__(self, model: Model, network: DenseNetwork, layer: str) -> None:
        self.model = model
        self.network = network
        self.depth = network.depth(layer, model.name)
        weight = network.weights[self.depth].astype(np.float64)
        self.basis: Array | None
        self.basis, self._coordinates = np.linalg.qr(weight)

    def __call__(self, inputs: Rows, targets: Array | None) -> Gradients:
        values = self.network.forward(self.model.numeric(inputs))
        outputs = values[-1]
        proba = self.network.proba(outputs)
        if targets is None:
            targets = self.model.predict(inputs)
        delta = -proba
        delta[np.arange(len(delta)), targets] += 1
        slopes = self._backward(values, self._by_outputs(outputs, delta))
        return Gradients(values[self.depth], slopes, proba, targets)

    def _by_outputs(self, outputs: Array, by_logits: Array) -> Array:
        delta = by_logits[:, -outputs.shape[1] :]
        return delta * expit(-outputs) if self.network.one_vs_rest else delta

    def _backward(self, values: list[Matrix], delta: Array) -> Array:
        return self.network.backward(values, delta, self.depth) @ self._coordinates.T

    def respond(self, inputs: Rows, method: str) -> Response:
        values = self.network.forward(self.model.numeric(inputs))
        outputs, is_proba = values[-1], method == "predict_proba"
        response = self.network.proba(outputs) if is_proba else outputs

        def pullback(weights: Array, basis: Array | None) -> Array:
            assert self.basis is not None
            if is_proba:
                weights = self._by_outputs(outputs, softmax_pullback(response, weights))
            own = self.basis.T if basis is None else self.basis.T @ basis
            return self._backward(values, weights) @ own

        return Response(response, response, pullback)
