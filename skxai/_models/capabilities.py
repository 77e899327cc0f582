"""What an adapter may offer beyond predictions. Engines ask with `isinstance`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from .._utils.typing import Array, Estimator, Matrix, Rows
from .base import Model
from .boosting.ensemble import BoostedTrees
from .calibrators import Calibrator
from .gradients.base import Differentiable, GradientSource
from .gradients.branches import Branches
from .layers import LayerChoice, Network
from .objective import ConvexModel
from .sklearn.forest import Forest
from .training import Part, Training

#: A net's state dict, and the learning rate there.
Checkpoint = tuple[dict[str, Any], float]
#: Given the name of a method, returns the columns that one part of a wrapper gives.
Responder = Callable[[str], Array]


@runtime_checkable
class HasFeatures(Protocol):
    """A model with a space of its own in which to compare rows."""

    def features(self, inputs: Rows, layer: str) -> Callable[[Rows], Matrix]:
        """Return the map from inputs to values at `layer`, given training inputs."""


@runtime_checkable
class HasInputGradients(Protocol):
    """A classifier that can be differentiated by its input, or by a hidden layer."""

    def input_gradients(self, inputs: Rows, layer: str) -> GradientSource | None:
        """Return exact gradients, or None if they would not be the estimator's."""


class Members(NamedTuple):
    """The classifiers in a wrapper, each with the method that it is asked."""

    asked: list[tuple[Estimator, str]]
    #: Gives the wrapper's columns, row by row, from the members'.
    combine: Callable[[list[Array]], Array]
    #: The step by which to differentiate that. A function that jumps needs a long one.
    step: float = 1e-6


@runtime_checkable
class HasDerivatives(Protocol):
    """A classifier of numbers whose response has a closed-form gradient."""

    def derivatives(self) -> Differentiable | None:
        """Return it, or None under a setting that has none."""


@runtime_checkable
class HasBranches(Protocol):
    """A classifier whose response is a sum over the leaves of trees."""

    def branches(self) -> Branches | None:
        """Describe the trees, or return None under a setting that breaks that form."""


@runtime_checkable
class HasMembers(Protocol):
    """A wrapper of classifiers whose response is a fixed function of theirs."""

    def members(self, method: str) -> Members:
        """Return what makes up the columns of the wrapper's `method`."""


@runtime_checkable
class HasObjective(Protocol):
    """A model at the optimum of a convex objective."""

    def objective(self, training: Training) -> ConvexModel:
        """Describe what it minimised. The proof is that the gradient vanishes."""


class ClosedForm(Protocol):
    """A classifier's logits, and exactly what each training row adds to them."""

    #: Any reason to doubt that these rows trained it.
    doubt: str

    def logits(self, inputs: Rows) -> Array:
        """Return (queries, classes) logits."""

    def effects(self, inputs: Rows, output: int, pooling: Array | None) -> Array:
        """Return one logit with each row minus without it, or its weighted sums."""

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        """Return the effects on each query's logits of its own one of `rows`."""


@runtime_checkable
class HasClosedForm(Protocol):
    """A classifier whose refit without a row has a formula."""

    def closed_form(self, training: Training) -> ClosedForm:
        """Describe it, and check the model's statistics against these rows."""


@runtime_checkable
class HasForest(Protocol):
    """A model that averages the leaves of its trees."""

    def forest(self, training: Training) -> Forest:
        """Describe the trees, and how they grew."""


@runtime_checkable
class HasBoostedTrees(Protocol):
    """A model that sums trees, each fitted to the errors of those before."""

    def boosted_trees(self, training: Training) -> BoostedTrees:
        """Describe the trees, and how they grew."""


@runtime_checkable
class HasLayers(Protocol):
    """A model whose parameters' gradients can be had row by row."""

    def network(self, training: Training, layers: LayerChoice) -> Network:
        """Return the source of gradients for some `layers`."""


@runtime_checkable
class HasCheckpoints(Protocol):
    """A net whose earlier weights may have been kept."""

    def read_checkpoints(self, checkpoints: Sequence[Any] | None) -> list[Checkpoint]:
        """Return the weights and learning rate of each given or recorded checkpoint."""

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """Return the model at one of its checkpoints."""


@runtime_checkable
class Delegates(Protocol):
    """A wrapper that takes its scores from one model, and only decides otherwise."""

    def delegate(self, training: Training) -> Part:
        """Return that model."""


@runtime_checkable
class Combines(Protocol):
    """A wrapper whose outputs are a fixed function of several models'."""

    def parts(self, training: Training) -> list[Part]:
        """Return those models."""

    def combine(self, parts: Sequence[Responder], method: str) -> Array:
        """Return the columns of the wrapper's `method`, row by row from the parts'."""


class Calibration(NamedTuple):
    """A classifier and its calibrator."""

    base: Part
    #: The calibration rows, each lot with the classifier that scored it.
    held_out: list[tuple[Part, Array]]
    calibrator: Calibrator
    #: Whether the wrapper took the classifier as it was, and did not train it.
    is_frozen: bool = False


@runtime_checkable
class Calibrates(Protocol):
    """A wrapper that `Combines` calibrated classifiers."""

    def calibrations(self, training: Training) -> list[Calibration]:
        """Return those classifiers."""

    def combine(self, parts: Sequence[Responder], method: str) -> Array:
        """See `Combines`."""


#: The capabilities that give influence, of a model that holds no other.
TRAINED = HasObjective, HasClosedForm, HasForest, HasBoostedTrees, HasLayers


def alternative(model: Model) -> str:
    """Advise an explainer that does take `model`."""
    if isinstance(model, TRAINED):
        return "Use InfluenceExplainer."
    if model.is_classifier and model.methods:
        return "KSDExplainer finds the training rows that it treats like a query."
    return "LimeTabularExplainer finds the columns behind its predictions."
