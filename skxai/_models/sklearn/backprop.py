"""Per-row gradients of scikit-learn's MLPs and plain linear models, in NumPy."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np
from scipy.special import expit, log_softmax

from ..._utils.blocks import runs
from ..._utils.rows import dense, stack
from ..._utils.typing import Array, Matmul, Matrix, Rows
from ..base import Model
from ..layers.base import LayerChoice, choose
from ..layers.blocks import Outer
from ..links import per_class
from .dense import DenseNetwork

_ROWS_PER_PASS = 2048


class NumpyNetwork:
    """Affine layers under a cross-entropy, squared or (with `is_exp`) Poisson loss.

    They are named ``"hidden_1"``, ``"hidden_2"``, ... and ``"output"``. The weight
    decay `alpha` comes with every batch of `batch_size` rows, or else once.
    """

    def __init__(
        self,
        model: Model,
        stacked: DenseNetwork,
        layers: LayerChoice,
        *,
        has_bias: bool = True,
        is_exp: bool = False,
        alpha: float = 0,
        batch_size: int | None = None,
    ) -> None:
        self.matmul: Matmul = np.matmul
        self.model, self.stacked = model, stacked
        self.is_exp, self.bias_width = is_exp, int(has_bias)
        self._alpha, self._batch_size = alpha, batch_size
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
        alpha = self._alpha * max(1, n_trained / (self._batch_size or n_trained))
        return [
            np.append(np.full(n_inputs - 1, alpha, float), 0)
            for n_inputs, _ in self.shapes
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
        self._raw = self.values[-1].astype(np.float64)
        self._look_at(network.model.output_index or 0)

    def _look_at(self, output: int) -> None:
        model = self.network.model
        self._columns = slice(output, output + 1 if model.n_outputs > 1 else None)
        raw = self._raw[:, self._columns]
        if model.is_classifier:
            self.outputs = log_softmax(per_class(raw), axis=1)
        else:
            self.outputs = np.exp(raw) if self.network.is_exp else raw

    def at_output(self, output: int) -> "NumpyPass":
        twin = copy(self)
        twin._look_at(output)
        return twin

    def _spread(self, seed: Array) -> Array:
        """Put the chosen output's seed among zeros for the others."""
        whole = np.zeros_like(self._raw)
        own = whole[:, self._columns]
        own[:] = seed[:, -own.shape[1] :]
        return whole

    def seed(self, gradient: Array) -> Array:
        if self.network.model.is_classifier:
            total = gradient.sum(axis=1, keepdims=True)
            return self._spread(gradient - np.exp(self.outputs) * total)
        return self._spread(
            gradient * self.outputs if self.network.is_exp else gradient
        )

    def loss_seed(self, targets: Array) -> Array:
        is_classifier = self.network.model.is_classifier
        if targets.ndim > 1:
            link = (
                expit if is_classifier else np.exp if self.network.is_exp else np.real
            )
            return link(self._raw) - targets
        if is_classifier:
            return self.seed(-np.eye(self.outputs.shape[1])[targets])
        return self._spread(self.outputs - targets[:, None])

    def blocks(self, seed: Array) -> Iterator[Outer]:
        seed = seed.astype(self.values[-1].dtype)
        ones = np.ones((len(seed), self.network.bias_width), seed.dtype)
        for depth in self.network.depths:
            deltas = self.stacked.backward(self.values, seed, depth)
            yield Outer(stack([self.values[depth], ones], axis=1), deltas[:, None])
