"""The rows that a final estimator was trained on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._utils.checksum import row_checksums
from .._utils.typing import Array, Estimator, Matrix, Rows


@dataclass(frozen=True)
class Training:
    """What an estimator's `fit` received."""

    inputs: Rows
    #: Its whole `y`, with a column for each output if it has several.
    labels: Array
    #: The encoded labels of the output that is explained.
    targets: Array
    weights: Array
    #: (these rows, the user's rows) sparse shares, where the two are not the same.
    sources: Matrix | None = None
    #: The steps whose part in training had to be replayed.
    replayed: tuple[str, ...] = ()

    @property
    def loss_targets(self) -> Array:
        """What a network's loss was given: the targets, or those of every output."""
        is_one = self.labels.ndim == 1
        return self.targets if is_one else self.labels.astype(np.float64)

    def folded_weights(self, X: Matrix) -> Array:
        """Give the first copy of an oversampled row the weight of all its copies.

        They leave together, which does more than the sum of each leaving alone. `X`
        is `inputs` as numbers.
        """
        if self.sources is None:
            return self.weights
        copies, rows, _ = sparse.find(self.sources == 1)
        keys = row_checksums(X)[copies] + rows.astype(np.uint64)
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        owners = np.arange(len(self.weights))
        owners[copies] = copies[first][group]
        return np.bincount(owners, self.weights, len(owners))


class Part(NamedTuple):
    """A fitted model inside a wrapper, and what the wrapper trained it on."""

    estimator: Estimator
    #: Its label for each of the wrapper's rows.
    labels: Array
    #: Those of them that it got. None for all.
    rows: Array | None = None
    is_weighted: bool = True
    output_index: int | None = None


class NotReplayableError(ValueError):
    """What a step or a wrapper did in training cannot be done again."""


def other_rows(evidence: str, causes: str = "") -> str:
    """Word the doubt that the model was fitted to the rows given to `fit`."""
    return (
        f"{evidence}, so influences will be inexact. Likely causes: {causes}the rows "
        "given to fit are not those it was trained on (a search passes folds, so give "
        "it an unfitted model), their labels or preparation differ, or sample_weight "
        "is not the one used in training."
    )
