"""What the gradients along the axes of a `TableEmbedding` share."""

from abc import ABC, abstractmethod

import numpy as np

from ..._utils.rows import spaced, take
from ..._utils.typing import Array, Rows
from ..base import Model
from .base import Gradients
from .table import TableEmbedding

_CHECKED_ROWS = 8


class TableSource(ABC):
    """A `GradientSource` whose slopes cost far more than its features, so are saved."""

    basis: Array | None = None
    #: How many rows to give it at once.
    rows_per_call = 512

    def __init__(self, model: Model, table: TableEmbedding) -> None:
        self.model, self.table = model, table

    @abstractmethod
    def __call__(self, inputs: Rows, targets: Array | None) -> Gradients:
        """Differentiate at `targets`, or else at the predicted classes."""

    def restore(
        self, inputs: Rows, targets: Array, slopes: Array, proba: Array
    ) -> Gradients | None:
        """Return saved gradients, unless this release or machine would give others."""
        rows = np.append(
            spaced(len(targets), _CHECKED_ROWS), proba.max(axis=1).argmin()
        )
        found, saved = self(take(inputs, rows), targets[rows]).slopes, slopes[rows]
        if (
            found.shape != saved.shape
            or abs(found - saved).max() > 1e-4 * abs(saved).max()
        ):
            return None
        return Gradients(self.table.encode(inputs), slopes, proba, targets)
