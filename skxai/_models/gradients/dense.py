"""Closed-form gradients of linear classifiers and MLPClassifier."""

import numpy as np
from scipy.special import expit

from ..._utils.typing import Array, Rows
from ..base import Model
from ..dense import DenseNetwork
from .base import Gradients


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
            targets = proba.argmax(axis=1)
        delta = -proba
        delta[np.arange(len(delta)), targets] += 1
        delta = delta[:, -outputs.shape[1] :]
        if self.network.one_vs_rest:
            delta *= expit(-outputs)
        slopes = self.network.backward(values, delta, self.depth) @ self._coordinates.T
        return Gradients(values[self.depth], slopes, proba, targets)
