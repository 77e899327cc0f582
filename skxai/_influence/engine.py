"""What each way of computing influence provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._models import Model
from .._utils.blocks import rows_that_fit
from .._utils.typing import Array, Rows

RANKING_ONLY = "for ranking only"


class Measure(NamedTuple):
    """A number for each query, from the estimator's responses and the targets."""

    name: str
    function: Callable[[Array, Array], Array]


class Engine(ABC):
    """Scores training rows for one kind of model. Positive supports.

    Its *outputs* are the (queries, K) raw numbers that a row's removal moves, such as
    margins. A wrapper's engine is built from its parts' outputs and `effects`.
    """

    units: str
    #: How `effects` fall short of real refits, for the units of a wrapper's scores.
    caveats: tuple[str, ...] = ()
    #: Whether its probabilities can be 0 or 1, where log-odds are infinite.
    reaches_certainty = False
    #: Whether its scores divide the prediction among the rows, and are no removals.
    is_additive = False
    #: Any reason to distrust the scores, which `fit` passes on as a warning.
    doubt = ""
    #: Whether it can tell the training rows from others.
    verifies_rows = True
    #: Whether `left_out` owes nothing to the row's own label, as a refit would not.
    forgets_labels = False
    #: The memory that `scores` needs for each query, and the most to give it at once.
    query_bytes: float = 0
    max_queries = 512
    #: The loss that it was trained on, of its predictions or decision values.
    own_loss: Measure | None = None
    #: The layers that it uses, of a network.
    layers: Sequence[str] = ()

    @property
    def block_size(self) -> int:
        """The number of queries to give `scores` at once."""
        return min(self.max_queries, rows_that_fit(self.query_bytes))

    def prepare(self) -> None:  # noqa: B027
        """Do the work that waited for the first query, before workers would each."""

    def find_fault(self, model: Model) -> str:
        """Say how its outputs differ from those of `model` itself, if they do."""
        method = model.methods[-1]
        found = self.respond(self.outputs(model.probe), method)
        return model.compare(found, model.respond(model.probe, method), method)

    @abstractmethod
    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        """Return the targets, given or predicted, and scores for runs of rows."""

    @abstractmethod
    def self_influence(self) -> Array:
        """Return each training row's score for itself, at its own label."""

    @abstractmethod
    def mislabel_scores(self) -> Array:
        """Return how badly each training row would be fitted without itself."""

    def outputs(self, inputs: Rows) -> Array:
        """Return the (queries, K) outputs."""
        raise NotImplementedError

    def respond(self, outputs: Array, method: str) -> Array:
        """Turn outputs into the columns that the estimator's `method` would give."""
        raise NotImplementedError

    def left_out(self) -> Array:
        """Return each training row's outputs, as if it had been left out."""
        raise NotImplementedError

    def predictions(self, outputs: Array) -> Array:
        """Turn outputs into logits before any calibration, or a regressor's values."""
        raise NotImplementedError

    def left_out_views(self) -> list[Array]:
        """Return one or more sets of `predictions` for each row without itself."""
        return [self.predictions(self.left_out())]

    def effects(self, inputs: Rows, output: int) -> Array:
        """Return one output with each row minus without it, as (queries, rows)."""
        raise NotImplementedError

    def all_effects(self, inputs: Rows, n_outputs: int) -> Array:
        """Return the (K, queries, rows) effects on every output."""
        return np.array([self.effects(inputs, k) for k in range(n_outputs)])

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        """Return the (queries, K) effects on each query of its own one of `rows`."""
        raise NotImplementedError

    def paired_scores(self, inputs: Rows, targets: Array, rows: Array) -> Array:
        """Return each query's score for its own one of `rows`, and for no others."""
        raise NotImplementedError

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        """Sum effects over outputs and queries, by (K, sums, queries) weights."""
        raise NotImplementedError

    def largest_moves(self, inputs: Rows) -> Iterator[tuple[int, Array]]:
        """Yield a few rows that move the model most, with the outputs' moves."""
        return iter(())

    def parameter_influence(self, rows: Array) -> Array:
        """Return the parameters with each of `rows`, minus those without it."""
        raise ValueError("parameter_influence needs a linear model.")

    def perturbation_influence(
        self, inputs: Rows, targets: Array, rows: Array, training: Rows
    ) -> Array:
        """Return the queries' gradients by `training`, the inputs at `rows`."""
        raise ValueError(
            "perturbation_influence needs one linear or kernel model, or a network."
        )
