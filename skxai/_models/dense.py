"""Linear classifiers and scikit-learn's MLPs as stacks of affine layers."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_expit, softmax
from sklearn.naive_bayes import ComplementNB, MultinomialNB
from sklearn.neural_network import MLPClassifier

from .._utils.rows import dense, n_rows, spaced, take
from .._utils.sklearn_private import ACTIVATIONS, DERIVATIVES, LinearClassifierMixin
from .._utils.typing import Array, Estimator, Matrix, Rows
from .base import Model, check_layer, per_class


@dataclass(frozen=True)
class DenseNetwork:
    """A stack of affine layers. A linear model is a stack of one."""

    weights: list[Array]
    biases: list[Array]
    activation: str = "identity"
    #: Whether probabilities are normalised sigmoids of the outputs, not their softmax.
    one_vs_rest: bool = False

    @classmethod
    def of_mlp(cls, mlp: Estimator) -> "DenseNetwork":
        """Read one of scikit-learn's MLPs."""
        return cls(mlp.coefs_, mlp.intercepts_, mlp.activation)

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


def dense_network(model: Model, inputs: Rows) -> DenseNetwork | None:
    """Return the classifier as a `DenseNetwork`, if one gives its probabilities."""
    estimator = model.estimator
    if isinstance(estimator, MLPClassifier):
        network = DenseNetwork.of_mlp(estimator)
    elif isinstance(estimator, LinearClassifierMixin):
        weight = np.atleast_2d(dense(estimator.coef_)).T
        network = DenseNetwork([weight], [estimator.intercept_])
    elif isinstance(estimator, MultinomialNB | ComplementNB):
        prior = estimator.class_log_prior_ * isinstance(estimator, MultinomialNB)
        network = DenseNetwork([estimator.feature_log_prob_.T], [prior])
    else:
        return None
    # Which link a model uses depends on its class, its options and the version of
    # scikit-learn, so let its own probabilities decide.
    sample = take(inputs, spaced(n_rows(inputs), 32))
    outputs, proba = network.forward(model.numeric(sample))[-1], model.proba(sample)
    links = [network, replace(network, one_vs_rest=True)][: outputs.shape[1]]
    best = min(links, key=lambda link: abs(link.proba(outputs) - proba).max())
    return best if np.allclose(best.proba(outputs), proba, atol=1e-3) else None
