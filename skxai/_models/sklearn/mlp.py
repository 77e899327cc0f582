"""The adapter for MLPClassifier and MLPRegressor."""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor

from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..base import Model
from ..layers import LayerChoice
from ..training import Training
from .backprop import NumpyNetwork
from .dense import DenseGradients, DenseNetwork, exact_gradients
from .holdout import without_validation_rows


class MLPModel(Model):
    """The hidden layers are ``"hidden_1"`` and so on, and the last is ``"output"``."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, MLPClassifier | MLPRegressor)

    @property
    def _stack(self) -> DenseNetwork:
        mlp = self.estimator
        return DenseNetwork(mlp.coefs_, mlp.intercepts_, mlp.activation)

    def features(self, inputs: Rows, layer: str) -> Callable[[Rows], Matrix]:
        return partial(self._hidden, self._stack.depth(layer, self.name))

    def _hidden(self, depth: int, inputs: Rows) -> Matrix:
        return self._stack.forward(self.numeric(inputs))[depth]

    def input_gradients(self, inputs: Rows, layer: str) -> DenseGradients | None:
        return exact_gradients(self, self._stack, layer)

    def network(self, training: Training, layers: LayerChoice) -> NumpyNetwork:
        mlp, batch_size = self.estimator, None
        if mlp.solver != "lbfgs":
            batch_size = 200 if mlp.batch_size == "auto" else mlp.batch_size
        return NumpyNetwork(
            self,
            self._stack,
            layers,
            is_exp=mlp.out_activation_ == "exp",
            alpha=mlp.alpha,
            batch_size=batch_size,
        )

    def trained_rows(self, labels: Array) -> Array | None:
        mlp = self.estimator
        if not mlp.early_stopping or mlp.solver == "lbfgs":
            return np.ones(len(labels), dtype=bool)
        return without_validation_rows(
            labels,
            mlp.validation_fraction,
            mlp.random_state,
            stratify=self.is_classifier and mlp.n_outputs_ == 1,
            n_draws=sum(w.size + w.shape[1] for w in mlp.coefs_),  # the first weights
        )
