"""The adapter for a plain function from a batch of rows to outputs."""

from functools import cached_property

import numpy as np

from .._utils.cache import key_of
from .._utils.optional import is_instance
from .._utils.rows import as_rows, n_rows
from .._utils.typing import Array, Rows
from .base import Model
from .links import are_probabilities


class FunctionModel(Model):
    """A regression if it gives one number a row, or else one score for each class.

    With an `output_index`, its columns are the outputs of a regression.
    """

    def inspect(self, inputs: Rows) -> None:
        """Count the function's columns."""
        if is_instance(self.estimator, "torch.nn.Module"):
            raise TypeError(
                "A torch module cannot take arrays. Pass skxai.wrap(module)."
            )
        super().inspect(inputs)
        self.name = "the function"
        outputs = self._call(self.probe)
        self._width = outputs.shape[1]
        self.gives_probabilities = are_probabilities(outputs)

    @cached_property
    def n_outputs(self) -> int:
        """The number of outputs. Classes are one."""
        return 1 if self.output_index is None else self._width

    @property
    def methods(self) -> list[str]:
        """Whatever a classifier's columns are, they stand for its probabilities."""
        return ["predict_proba" if self.is_classifier else "predict"]

    def _classes(self) -> Array | None:
        return np.arange(self._width) if self._width > self.n_outputs else None

    def _call(self, inputs: Rows) -> Array:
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

    def proba(self, inputs: Rows) -> Array:
        """Return the function's outputs in columns, be they probabilities or not."""
        outputs = self._call(inputs)
        return outputs if self.is_classifier else outputs[:, [self.output_index or 0]]

    def predict(self, inputs: Rows) -> Array:
        """Return the highest-scoring classes, or the function's values."""
        return self.choose(self.proba(inputs))

    def identity(self) -> str:
        """Hash what the function gives too, as it may read a file or call a server."""
        return super().identity() + key_of(self._call(self.probe))
