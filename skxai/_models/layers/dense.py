"""Per-row gradients of scikit-learn's MLPs and plain linear models, in NumPy."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor

from ..._utils.blocks import runs
from ..._utils.rows import dense, stack
from ..._utils.typing import Array, Estimator, Matmul, Matrix, Rows
from ..base import Model, per_class
from ..dense import DenseNetwork, dense_network
from .base import LayerChoice, choose
from .blocks import Outer

MLPS = (MLPClassifier, MLPRegressor)
_ROWS_PER_PASS = 2048


def is_numpy_network(estimator: Estimator) -> bool:
    """Tell whether the model is affine layers under a cross-entropy or squared loss."""
    return isinstance(estimator, (*MLPS, LogisticRegression, LinearRegression, Ridge))


class NumpyNetwork:
    """The layers are named ``"hidden_1"``, ``"hidden_2"``, ... and ``"output"``."""

    def __init__(self, model: Model, inputs: Rows, layers: LayerChoice) -> None:
        estimator = model.estimator
        if isinstance(estimator, MLPS):
            stacked = DenseNetwork.of_mlp(estimator)
        elif model.is_classifier:
            stacked = dense_network(model, inputs)  # type: ignore[assignment]
        else:
            stacked = DenseNetwork(
                [estimator.coef_.reshape(-1, 1)], [estimator.intercept_]
            )
        if stacked.one_vs_rest:
            raise ValueError(f"A one-vs-rest {model.name} is not supported.")
        self.matmul: Matmul = np.matmul
        self.model, self.stacked = model, stacked
        self.is_exp = getattr(estimator, "out_activation_", None) == "exp"
        self.bias_width = int(getattr(estimator, "fit_intercept", True))
        known = [*stacked.hidden, "output"]
        self.names = choose(known, layers, model.name)
        self.depths = [known.index(name) for name in self.names]
        self.shapes = [
            (len(stacked.weights[i]) + self.bias_width, stacked.weights[i].shape[1])
            for i in self.depths
        ]
        self.positions = [1] * len(self.names)
        self.has_bias = [bool(self.bias_width)] * len(self.names)
        self.skipped: list[str] = []

    def passes(self, inputs: Rows) -> Iterator["NumpyPass"]:
        X = self.model.numeric(inputs)
        return (
            NumpyPass(self, self.stacked, X[rows])
            for rows in runs(X.shape[0], _ROWS_PER_PASS)
        )

    def penalties(self, n_trained: float) -> list[Array]:
        estimator = self.model.estimator
        alpha = estimator.alpha
        if estimator.solver != "lbfgs":  # the whole penalty comes with every batch
            batch = 200 if estimator.batch_size == "auto" else estimator.batch_size
            alpha *= n_trained / min(batch, n_trained)
        return [
            np.append(np.full(n_inputs - 1, alpha), 0) for n_inputs, _ in self.shapes
        ]

    def mixed_gradient(self, row: Rows, target: Array, vectors: list[Array]) -> Array:
        # The derivatives commute: see how the input's gradient moves with the weights.
        x = dense(self.model.numeric(row)).astype(np.float64)
        step = 1e-6 / (max(np.abs(vector).max() for vector in vectors) or 1)

        def input_gradient(step: float) -> Array:
            weights, biases = (
                [a.astype(np.float64) for a in arrays]
                for arrays in (self.stacked.weights, self.stacked.biases)
            )
            for depth, vector in zip(self.depths, vectors, strict=True):
                weights[depth] += step * vector[:-1].astype(np.float64)
                biases[depth] += step * vector[-1].astype(np.float64)
            moved = NumpyPass(
                self, replace(self.stacked, weights=weights, biases=biases), x
            )
            return (
                moved.stacked.backward(moved.values, moved.loss_seed(target), 0)[0]
                @ weights[0].T
            )

        return (input_gradient(step) - input_gradient(-step)) / (2 * step)


class NumpyPass:
    """The raw outputs are those before the softmax, or any other link."""

    def __init__(self, network: NumpyNetwork, stacked: DenseNetwork, X: Matrix) -> None:
        self.network, self.stacked = network, stacked
        self.values = stacked.forward(X)
        raw = self.values[-1].astype(np.float64)
        if network.model.is_classifier:
            self.outputs = log_softmax(per_class(raw), axis=1)
        else:
            self.outputs = np.exp(raw) if network.is_exp else raw

    def seed(self, gradient: Array) -> Array:
        if not self.network.model.is_classifier:
            return gradient * self.outputs if self.network.is_exp else gradient
        gradient = gradient - np.exp(self.outputs) * gradient.sum(axis=1, keepdims=True)
        return gradient[:, -self.values[-1].shape[1] :]

    def loss_seed(self, targets: Array) -> Array:
        if self.network.model.is_classifier:
            return self.seed(-np.eye(self.outputs.shape[1])[targets])
        return self.outputs - targets[:, None]

    def blocks(self, seed: Array) -> Iterator[Outer]:
        seed = seed.astype(self.values[-1].dtype)
        ones = np.ones((len(seed), self.network.bias_width), seed.dtype)
        for depth in self.network.depths:
            deltas = self.stacked.backward(self.values, seed, depth)
            yield Outer(stack([self.values[depth], ones], axis=1), deltas[:, None])
