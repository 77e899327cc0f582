"""What a model of the noise concludes about the labels."""

from typing import NamedTuple

import numpy as np

from .._utils.typing import Array

# On clean labels the best F1 is low, and would let in rows that are hardly suspect.
_LEAST_THRESHOLD = 1 / 3


class Posterior(NamedTuple):
    """The chance that each label is wrong, and the likeliest target if it is."""

    probabilities: Array
    suggested: Array
    #: The share of the labels' entropy, or spread, that the predictions remove.
    skill: float

    @property
    def expected_finds(self) -> float:
        """The wrong labels found, if each row is reviewed with its own probability."""
        return float(self.probabilities @ self.probabilities)

    def flagged(self, threshold: float | None) -> Array:
        """Return the rows above `threshold`, likeliest first.

        By default it maximises the expected F1, which takes half of that maximum.
        """
        order = np.argsort(-self.probabilities, kind="stable")
        ranked = self.probabilities[order]
        if threshold is None:
            halves = ranked.cumsum() / (np.arange(1, len(order) + 1) + ranked.sum())
            threshold = max(halves.max(), _LEAST_THRESHOLD)
        return order[ranked > threshold]
