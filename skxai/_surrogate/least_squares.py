"""The regression of a table's samples on the terms of some of its columns."""

import numpy as np
from scipy.linalg.lapack import dposv

from .._utils.typing import Array
from .regression import RIDGE

# In neighbours.
_SHRINKAGE = 5


class LeastSquares:
    """Steps are fitted column by column, and whole neighbours by all columns at once.

    `steps` has shape (terms, paths), and `effects` (columns, paths). `owner` gives each
    term's row of `effects`. `whole` has a row for each term and a last one for the
    outputs, all centred and weighted. Coefficients shrink towards `prior`, those with a
    `stiffness` the more so.
    """

    def __init__(
        self,
        steps: Array,
        effects: Array,
        whole: Array,
        owner: Array,
        prior: Array,
        stiffness: Array,
    ) -> None:
        self._steps, self._effects, self._owner = steps, effects, owner
        self._whole, self._levels = whole[:-1], whole[-1]
        self._prior, self._stiffness = prior, stiffness
        #: Shape (columns, terms).
        self.belongs = owner == np.arange(len(effects))[:, None]
        self._gram = steps @ steps.T * self.belongs[owner] + self._whole @ self._whole.T

    def _residuals(self, coef: Array) -> tuple[Array, Array]:
        return (
            self._effects - self.belongs * coef @ self._steps,
            self._levels - coef @ self._whole,
        )

    def solve(self, columns: Array, offsets: Array) -> tuple[Array, Array]:
        """Fit with a mask of the columns.

        Return the coefficients, and for each column the standard error of their dot
        product with `offsets`.
        """
        kept = np.flatnonzero(columns[self._owner] & (self._gram.diagonal() > 0))
        coef = self._prior * columns[self._owner]
        effects, levels = self._residuals(coef)
        moments = (effects @ self._steps.T)[self._owner[kept], kept]
        moments += (self._whole @ levels)[kept]
        total = np.square(effects).sum() + levels @ levels
        readout = self.belongs[:, kept] * offsets[kept]
        system = self._penalised(kept, moments, total)
        solved = _solve(system, np.vstack([moments, readout]).T).T
        coef[kept] += solved[0]

        # White's estimate, with each path as one observation.
        effects, levels = self._residuals(coef)
        weights = np.zeros(self.belongs.shape)
        weights[:, kept] = solved[1:]
        scores = effects[self._owner]
        scores *= self._steps
        parts = weights @ scores, weights @ self._whole * levels
        variance = sum(np.einsum("cp,cp->c", part, part) for part in parts)
        return coef, np.sqrt(variance)

    def _penalised(self, kept: Array, moments: Array, total: float) -> Array:
        """Add a ridge that grows with the misfit, so that an exact fit stays exact."""
        system = self._gram[kept][:, kept]
        sizes, diagonal = system.diagonal().copy(), np.diag_indices(len(kept))
        system[diagonal] += RIDGE * sizes
        explained = moments @ _solve(system, moments)
        misfit = max(0, 1 - explained / total) if total else 0
        n_rows = self._steps.shape[1] + len(self._levels)
        system[diagonal] += misfit * (
            _SHRINKAGE * sizes / n_rows + self._stiffness[kept]
        )
        return system


def _solve(system: Array, sides: Array) -> Array:
    """Solve by Cholesky, at half the work of LU, unless rounding defeats it."""
    if not len(system):
        return sides
    _, solution, failed = dposv(system.T, sides, lower=True)
    return np.linalg.solve(system, sides) if failed else solution
