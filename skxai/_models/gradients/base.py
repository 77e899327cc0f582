"""What each way of differentiating a classifier provides."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, Self

from ..._utils.rows import stack
from ..._utils.typing import Array, Matrix, Rows

#: Given (rows, columns) weights on a model's response, and a basis or None for the
#: identity, returns the gradient of each row's weighted sum in that basis.
Pullback = Callable[[Array, Array | None], Array]


class Gradients(NamedTuple):
    """Rows as one layer of a classifier sees them."""

    #: (rows, width) values at the layer.
    features: Matrix
    #: Gradients of log p(target) by `features`, as coordinates in the source's basis.
    slopes: Array
    #: (rows, classes) predicted probabilities.
    proba: Array
    targets: Array

    @classmethod
    def join(cls, blocks: Iterable[Self]) -> Self:
        """Concatenate blocks of rows."""
        return cls(*map(stack, zip(*blocks, strict=True)))


class GradientSource(Protocol):
    """Computes `Gradients` for blocks of rows."""

    #: (width, rank) orthonormal columns that span every gradient, so that wide
    #: sparse rows need no dense ones. None stands for the identity.
    basis: Array | None

    def __call__(self, inputs: Rows, targets: Array | None) -> Gradients:
        """Differentiate at `targets`, or else at the predicted classes."""


class Response(NamedTuple):
    """The columns of ``predict_proba`` or ``decision_function``, and their gradient."""

    values: Array
    #: What they are under a little noise, for a model that jumps. Else the same.
    blurred: Array
    #: The gradient of `blurred`.
    pullback: Pullback


class Differentiable(Protocol):
    """A classifier, or a part of one, through which the chain rule can pass."""

    def respond(self, inputs: Rows, method: str) -> Response:
        """Evaluate one of the classifier's methods."""
