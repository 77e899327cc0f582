"""What each way of computing influence provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from .._utils.typing import Array, Rows


class Engine(ABC):
    """Scores training rows for one kind of model. Positive supports."""

    units: str
    #: Any reason to distrust the scores, which `fit` passes on as a warning.
    doubt = ""
    #: Whether it can tell the training rows from others.
    verifies_rows = True
    #: The memory that `scores` needs for each query.
    query_bytes: float = 0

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

    def parameter_influence(self, rows: Array) -> Array:
        """Return the parameters with each of `rows`, minus those without it."""
        raise ValueError(
            "parameter_influence needs a linear model or a neural network."
        )

    def perturbation_influence(
        self, inputs: Rows, targets: Array, rows: Array, training: Rows
    ) -> Array:
        """Return the queries' gradients by `training`, the inputs at `rows`."""
        raise ValueError("perturbation_influence needs gradients, which trees lack.")


def other_rows(evidence: str, causes: str = "") -> str:
    """Word the doubt that the model was fitted to the rows given to `fit`."""
    return (
        f"{evidence}, so influences will be inexact. Likely causes: {causes}the rows "
        "given to fit are not those it was trained on (a search passes folds, so give "
        "it an unfitted model), they are prepared differently, or sample_weight is "
        "missing."
    )
