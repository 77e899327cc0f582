"""Following few of a softmax's outputs, since each costs a solve for every query.

The loss turns on the label's output and on those of its likeliest rivals. The other
classes count as one, whose output is their log-sum-exp and moves linearly with theirs.
"""

import numpy as np
from scipy.special import logsumexp

from .._utils.typing import Array

_MAX_OUTPUTS, _N_KEPT = 12, 5


def n_followed(n_outputs: int) -> int:
    """Count the outputs that `Followed` leaves."""
    return n_outputs if n_outputs <= _MAX_OUTPUTS else _N_KEPT + 1


class Followed:
    """One objective's `outputs` and `labels`, with any unlikely classes as one."""

    def __init__(self, outputs: Array, labels: Array) -> None:
        self.outputs, self.labels, self._shares = outputs, labels, None
        if outputs.shape[1] > _MAX_OUTPUTS:
            ranks = np.where(labels > 0, -np.inf, -outputs)
            self._kept = np.argpartition(ranks, _N_KEPT)[:, :_N_KEPT]
            rest = outputs.copy()
            np.put_along_axis(rest, self._kept, -np.inf, axis=1)
            total = logsumexp(rest, axis=1, keepdims=True)
            self._shares = np.exp(rest - total)
            self.outputs, self.labels = self.moves(outputs), self.moves(labels)
            self.outputs[:, -1:] = total

    def moves(self, steps: Array) -> Array:
        """Return their moves, given those of all outputs."""
        if self._shares is None:
            return steps
        kept = np.take_along_axis(steps, self._kept, axis=1)
        return np.column_stack([kept, (self._shares * steps).sum(axis=1)])

    def gradients(self) -> list[Array]:
        """Return the gradient of each by all outputs."""
        n, width = self.outputs.shape
        if self._shares is None:
            return [np.tile(unit, (n, 1)) for unit in np.eye(width)]
        classes = np.arange(self._shares.shape[1])
        return [*(1.0 * (k[:, None] == classes) for k in self._kept.T), self._shares]
