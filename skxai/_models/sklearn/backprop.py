"""Per-row gradients of scikit-learn's MLPs and plain linear models, in NumPy."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import expit, log_softmax

from ..._utils.blocks import runs
from ..._utils.rows import dense, stack
from ..._utils.typing import Array, Matrix, Rows
from ..base import Model
from ..layers.base import LayerChoice, listed, no_such_layer
from ..layers.blocks import Outer
from ..links import per_class
from ..losses import Softmax
from .dense import DenseNetwork

_ROWS_PER_PASS = 2048


class NumpyNetwork:
    """Affine layers under a cross-entropy, squared or (with `is_exp`) Poisson loss.

    They are named ``"hidden_1"``, ``"hidden_2"``, ... and ``"output"``. The weight
    decay `alpha` comes with every batch of `batch_size` rows, or else once.
    """

    doubt = fault = ""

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
        self.model, self.stacked = model, stacked
        self.dtype = stacked.weights[0].dtype
        self.is_exp, self.bias_width = is_exp, int(has_bias)
        self._alpha, self._batch_size = alpha, batch_size
        known = [*stacked.hidden, "output"]
        wanted = known if layers is None else listed(layers)
        wanted = ["output" if name == "last" else name for name in wanted]
        if unknown := [name for name in wanted if name not in known]:
            raise no_such_layer(unknown[0], known, model.name)
        self.names = [name for name in known if name in wanted]
        self.depths = [known.index(name) for name in self.names]
        self.shapes = [
            (len(stacked.weights[i]) + self.bias_width, stacked.weights[i].shape[1])
            for i in self.depths
        ]
        self.positions = [1] * len(self.names)

    def asarray(self, values: Array) -> Array:
        return values

    def passes(self, inputs: Rows) -> Iterator["NumpyPass"]:
        X = self.model.numeric(inputs)
        return (
            NumpyPass(self, self.stacked, X[rows])
            for rows in runs(X.shape[0], _ROWS_PER_PASS)
        )

    def penalties(self, n_trained: float) -> list[Array]:
        alpha = self._alpha * max(1, n_trained / (self._batch_size or n_trained))
        return [
            np.repeat([alpha, 0.0], [(a - self.bias_width) * d, self.bias_width * d])
            for a, d in self.shapes
        ]

    def last_layer(self, inputs: Rows) -> tuple[Matrix, Array, bool]:
        found = [(run.values[-2], run.outputs) for run in self.passes(inputs)]
        features, outputs = map(stack, zip(*found, strict=True))
        return features, outputs, bool(self.bias_width)

    def mixed_gradient(self, row: Rows, target: Array, vectors: list[Array]) -> Array:
        # The derivatives commute: see how the input's gradient moves with the weights.
        x = dense(self.model.numeric(row)).astype(np.float64)
        vectors = list(map(np.reshape, vectors, self.shapes))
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
        model, output = network.model, network.model.output_index or 0
        self._columns = slice(output, output + 1 if model.n_outputs > 1 else None)
        raw = self._raw[:, self._columns]
        if model.is_classifier:
            self.outputs = log_softmax(per_class(raw), axis=1)
        else:
            self.outputs = np.exp(raw) if self.network.is_exp else raw

    def predicted(self) -> Array:
        return self.network.model.choose(self.outputs)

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

    def loss_roots(self, targets: Array) -> Array:
        raw, is_classifier = self._raw, self.network.model.is_classifier
        if is_classifier and targets.ndim == 1 and raw.shape[1] > 1:
            return np.moveaxis(Softmax().root(self.outputs, self.outputs), 2, 0)
        if is_classifier:
            curvature = expit(raw) * expit(-raw)
        else:
            curvature = np.exp(raw) if self.network.is_exp else np.ones_like(raw)
        return np.eye(raw.shape[1])[:, None] * np.sqrt(curvature)

    def blocks(self, seed: Array) -> Iterator[Outer]:
        seed = seed.astype(self.values[-1].dtype)
        ones = np.ones((len(seed), self.network.bias_width), seed.dtype)
        for depth in self.network.depths:
            deltas = self.stacked.backward(self.values, seed, depth)
            yield Outer(stack([self.values[depth], ones], axis=1), deltas[:, None])
