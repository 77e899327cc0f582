"""What each kind of network provides to the gradient-based explainers."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

from ..._utils.typing import Array, Matmul, Rows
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

    def at_output(self, output: int) -> "Pass":
        """Return the same pass, with `outputs` for another of several outputs."""

    def seed(self, gradient: Array) -> Array:
        """Turn a gradient by `outputs` into a seed."""

    def loss_seed(self, targets: Array) -> Array:
        """Return the seed of each row's training loss, in float64.

        Of several outputs, (rows,) targets give the loss of the chosen one alone, and
        (rows, outputs) targets the whole.
        """

    def blocks(self, seed: Array) -> Iterator[Outer]:
        """Backpropagate, and yield each layer's per-row gradients."""


class Network(Protocol):
    """Some layers of a model."""

    model: Model
    matmul: Matmul
    #: The layers' names, and their (inputs, outputs) shapes, bias included.
    names: list[str]
    shapes: list[tuple[int, int]]
    #: Trainable parameters that were asked for but cannot be used.
    skipped: list[str]
    #: For each layer, the outer products in a row's gradient, and if it has a bias.
    positions: list[int]
    has_bias: list[bool]

    def passes(self, inputs: Rows) -> Iterator[Pass]:
        """Run the inputs forward, in batches."""

    def penalties(self, n_trained: float) -> list[Array]:
        """Return the weight decay on the summed loss, for each layer's inputs."""

    def mixed_gradient(self, row: Rows, target: Array, vectors: list[Array]) -> Array:
        """Return the gradient by one row's input of its loss gradient dot `vectors`."""


def choose(names: Sequence[str], layers: LayerChoice, model_name: str) -> list[str]:
    """Return those of `names`, given in the order they run, that `layers` selects."""
    if layers is None:
        return list(names)
    chosen: set[str] = set()
    for wanted in [layers] if isinstance(layers, str) else layers:
        found = [name for name in names if f"{name}.".startswith(f"{wanted}.")]
        if wanted == "last":
            found = list(names[-1:])
        if not found:
            raise ValueError(
                f"{model_name} has no layer {wanted!r}. Choose from {['last', *names]}."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]
