"""The adapter for a plain function from a batch of rows to outputs."""

import numpy as np

from .._utils.optional import is_instance
from .._utils.rows import as_rows, n_rows
from .._utils.typing import Array, Rows
from .base import Model, are_probabilities


class FunctionModel(Model):
    """A regression if it gives one number a row, or else one score for each class."""

    _n_outputs = 0

    @property
    def is_classifier(self) -> bool:
        """Whether the function scores classes."""
        return self._n_outputs > 1

    @property
    def classes(self) -> Array:
        """The positions of the function's output columns."""
        return np.arange(self._n_outputs)

    def prepare(self, X: Rows, *, reset: bool = False) -> Rows:
        """Return `X`. With `reset`, count the function's outputs."""
        if reset:
            if is_instance(self.estimator, "torch.nn.Module"):
                raise TypeError(
                    "A torch module cannot take arrays. Wrap it in a skorch net, as in "
                    "NeuralNetClassifier(module, nn.CrossEntropyLoss).initialize()."
                )
            self.name = "the function"
            outputs = self.proba(X)
            self._n_outputs = outputs.shape[1]
            self.gives_probabilities = are_probabilities(outputs)
        return X

    def proba(self, inputs: Rows) -> Array:
        """Return the function's outputs in columns, be they probabilities or not."""
        outputs = np.asarray(as_rows(self.estimator(inputs)))
        if (
            outputs.ndim not in {1, 2}
            or len(outputs) != n_rows(inputs)
            or outputs.dtype.kind not in "biuf"
        ):
            raise ValueError(
                "The function must return numbers of shape (n,) or (n, classes), but "
                f"for {n_rows(inputs)} rows it gave {outputs.dtype} of shape "
                f"{outputs.shape}."
            )
        return outputs.reshape(len(outputs), -1)

    def predict(self, inputs: Rows) -> Array:
        """Return the highest-scoring classes, or the function's values."""
        return self.choose(self.proba(inputs))
