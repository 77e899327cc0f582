"""What each kind of network provides to the gradient-based explainers."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from ..._utils.typing import Array, DeviceArray, Matrix, Rows
from ..base import Model
from .blocks import Outer

#: None for every trainable layer, "last", or names of layers or of modules above them.
LayerChoice: TypeAlias = str | Sequence[str] | None


class Pass(Protocol):
    """One batch's forward pass, from which several gradients can be taken.

    A *seed* is a gradient by the network's raw outputs, with one row for each input.
    """

    #: (rows, classes) log-probabilities, or a regressor's (rows, 1) predictions,
    #: for the chosen output.
    outputs: Array

    def predicted(self) -> Array:
        """Return the predicted targets."""

    def seed(self, gradient: Array) -> Array:
        """Turn a gradient by `outputs` into a seed."""

    def loss_seed(self, targets: Array) -> Array:
        """Return the seed of each row's training loss, in float64.

        Of several outputs, (rows,) targets give the loss of the chosen one alone, and
        (rows, outputs) targets the whole.
        """

    def loss_roots(self, targets: Array) -> Array:
        """Return (roots, rows, width) seeds, whose outer products sum to the Hessian.

        That is the Hessian of each row's training loss by its raw outputs.
        """

    def blocks(self, seed: Array) -> Iterator[Outer]:
        """Backpropagate, and yield each layer's per-row gradients."""


class Network(Protocol):
    """Some layers of a model."""

    model: Model
    #: The precision of the gradients.
    dtype: np.dtype[Any]
    #: The layers' names, and their (inputs, outputs) shapes, bias included.
    names: list[str]
    shapes: list[tuple[int, int]]
    #: For each layer, the outer products in a typical row's gradient.
    positions: list[int]
    #: Any reason to distrust the gradients, and any to refuse those of the loss.
    doubt: str
    fault: str

    def asarray(self, values: Array) -> DeviceArray:
        """Return an array in the network's library and on its device, to be read."""

    def passes(self, inputs: Rows) -> Iterator[Pass]:
        """Run the inputs forward, in batches."""

    def penalties(self, n_trained: float) -> list[Array]:
        """Return the weight decay on the summed loss, for each layer's parameters."""

    def last_layer(self, inputs: Rows) -> tuple[Matrix, Array, bool]:
        """Return the last linear layer's inputs, the outputs, and if it has a bias."""

    def mixed_gradient(
        self, row: Rows, target: Array, vectors: list[DeviceArray]
    ) -> Array:
        """Return the gradient by one row's input of its loss gradient dot `vectors`."""


def listed(layers: str | Sequence[str]) -> list[str]:
    """Return one name, or several, as a list."""
    return [layers] if isinstance(layers, str) else list(layers)


def is_within(name: str, wanted: str) -> bool:
    """Tell whether a dotted name is `wanted`, or lies below it."""
    return f"{name}.".startswith(f"{wanted}.")


def no_such_layer(wanted: str, names: Sequence[str], model_name: str) -> ValueError:
    """Word the refusal of a name in `layers`."""
    return ValueError(
        f"{model_name} has no layer {wanted!r}. Choose from {['last', *names]}."
    )
