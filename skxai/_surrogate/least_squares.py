"""The regression of a table's samples on the terms of some of its columns."""

import numpy as np

from .._utils.typing import Array
from .regression import RIDGE

# In neighbours. A line's is larger, since a few extreme values could tilt it far.
_SHRINKAGE, _LINE_SHRINKAGE = 5, 100


class LeastSquares:
    """Steps are fitted column by column, and whole neighbours by all columns at once.

    `steps` has shape (terms, paths), and `effects` (columns, paths). `owner` gives each
    term's row of `effects`. `whole` has a row for each term and a last one for the
    outputs, all centred and weighted.
    """

    def __init__(
        self, steps: Array, effects: Array, whole: Array, owner: Array, is_line: Array
    ) -> None:
        self._steps, self._effects, self._owner = steps, effects, owner
        self._whole, self._levels = whole[:-1], whole[-1]
        self._is_line = is_line
        #: Shape (columns, terms).
        self.belongs = owner == np.arange(len(effects))[:, None]
        self._gram = steps @ steps.T * self.belongs[owner] + self._whole @ self._whole.T
        self._moments = np.einsum("tp,tp->t", steps, effects[owner])
        self._moments += self._whole @ self._levels

    def solve(self, columns: Array, offsets: Array) -> tuple[Array, Array]:
        """Fit with a mask of the columns.

        Return the coefficients, and for each column the standard error of their dot
        product with `offsets`.
        """
        kept = np.flatnonzero(columns[self._owner] & (self._gram.diagonal() > 0))
        readout = self.belongs[:, kept] * offsets[kept]
        sides = np.vstack([self._moments[kept], readout])
        solved = np.linalg.solve(self._penalised(kept), sides.T).T
        coef = np.zeros(len(self._owner))
        coef[kept] = solved[0]

        # White's estimate, with each path as one observation.
        residuals = self._effects - self.belongs * coef @ self._steps
        scores = (
            self._steps[kept] * residuals[self._owner[kept]],
            self._whole[kept] * (self._levels - coef @ self._whole),
        )
        variance = sum(np.square(solved[1:] @ part).sum(axis=1) for part in scores)
        return coef, np.sqrt(variance)

    def _penalised(self, kept: Array) -> Array:
        """Add a ridge that grows with the misfit, so that an exact fit stays exact."""
        system, moments = self._gram[kept][:, kept], self._moments[kept]
        sizes, diagonal = system.diagonal().copy(), np.diag_indices(len(kept))
        system[diagonal] += RIDGE * sizes
        total = np.square(self._effects).sum() + self._levels @ self._levels
        explained = moments @ np.linalg.solve(system, moments)
        misfit = max(0, 1 - explained / total) if total else 0
        n_paths = self._steps.shape[1]
        system[diagonal] += misfit * (
            _SHRINKAGE * sizes / (n_paths + len(self._levels))
            + _LINE_SHRINKAGE * self._is_line[kept] * bool(n_paths)
        )
        return system
