"""A table's surrogate: a sum of one simple function of each column.

A straight line alone misjudges skewed columns and thresholds. So a number also has
terms for its rank, for how far that is from the query's, and for differing from the
query at all. A category has a term for each common level and one for the query's own.
"""

import numpy as np

from .._utils.threads import one_blas_thread
from .._utils.typing import Array
from .columns import Cells, Columns
from .paths import Paths
from .regression import RIDGE, effective_size, r_squared

# In ranks: further than this from the query, all values are equally far.
_REACH = 0.6
# In neighbours.
_SHRINKAGE, _LINE_SHRINKAGE = 5, 100
# A net in single precision may give one row slightly different outputs.
_ROUNDING = 1e-6


class AdditiveSurrogate:
    """The surrogate around one query."""

    def __init__(self, columns: Columns, query: Cells) -> None:
        self._columns, self._query = columns, query
        self._numbers = np.flatnonzero(~columns.is_category)
        self._categories = np.flatnonzero(columns.is_category)
        self._gappy = np.flatnonzero(
            (columns.missing_share > 0) | np.isnan(query.values[:, 0])
        )
        own = np.column_stack([self._categories, query.values[self._categories, 0]])
        is_other = columns.common[:, 1] != query.values[columns.common[:, 0], 0]
        self._levels = np.vstack([own.astype(np.intp), columns.common[is_other]])
        #: The column that each term belongs to.
        self._owner = np.concatenate(
            [np.tile(self._numbers, 4), self._gappy, self._levels[:, 0]]
        )

    def _nearness(self, ranks: Array) -> list[Array]:
        gaps = np.abs(ranks - self._query.ranks[self._numbers])
        return [np.minimum(gaps, _REACH), gaps > 0]

    def _terms(self, cells: Cells) -> Array:
        """Return shape (terms, rows)."""
        columns, numbers = self._columns, self._numbers
        lines = cells.values[numbers] - columns.mean[numbers, None]
        lines /= columns.scale[numbers, None]
        lines[np.isnan(lines)] = 0
        return np.concatenate(
            [
                lines,
                ranks := cells.ranks[numbers],
                *self._nearness(ranks),
                np.isnan(cells.values[self._gappy]),
                cells.values[self._levels[:, 0]] == self._levels[:, 1:],
            ]
        )

    def _training_means(self) -> Array:
        columns = self._columns
        ranks = columns.reference.ranks[self._numbers]
        return np.concatenate(
            [
                np.zeros(len(ranks)),
                np.full(len(ranks), 0.5),
                *(term.mean(axis=1) for term in self._nearness(ranks)),
                columns.missing_share[self._gappy],
                [columns.shares[j].get(code, 0) for j, code in self._levels.tolist()],
            ]
        )

    @one_blas_thread()
    def fit(
        self, paths: Paths, cells: Cells, outputs: Array, max_features: int | None
    ) -> dict[str, Array]:
        """Fit to the outputs for `paths`, whose neighbours are `cells`."""
        own, means = self._terms(self._query), self._training_means()
        terms = self._terms(cells)
        terms -= own
        problem = _LeastSquares(paths, terms, outputs, self._owner)
        # Each column's attribution is one row of this, times the coefficients.
        readout = problem.belongs * (own[:, 0] - means)

        is_line = np.arange(len(terms)) < len(self._numbers)
        self._coef, errors = problem.solve(problem.is_read, is_line, readout)
        if max_features is not None:
            strength = np.abs(readout @ self._coef)
            is_top = np.argsort(-strength, kind="stable").argsort() < max_features
            self._coef, errors = problem.solve(
                problem.is_read & is_top, is_line, readout
            )
        attribution = readout @ self._coef

        weights = (
            np.ones(len(outputs))
            if paths.weights is None
            else np.append(paths.weights, 0)
        )
        residuals = outputs - paths.totals(problem.belongs * self._coef @ terms)
        prediction = weights @ residuals / weights.sum()
        self._intercept = prediction - self._coef @ own[:, 0]
        return {
            "attribution": attribution,
            "std_error": errors,
            "coef": self._slopes(problem.gram, attribution, means),
            "intercept": prediction - attribution.sum(),
            "r2": r_squared(outputs, residuals, weights),
            "effective_sample_size": effective_size(weights),
        }

    def _slopes(self, gram: Array, attribution: Array, means: Array) -> Array:
        """Return the slope of the line that best fits each column's function.

        For a category it is the step from the other levels to the query's own.
        """
        k, slopes = len(self._numbers), np.zeros(len(attribution))
        terms = np.arange(4 * k).reshape(4, k)
        rise = (self._coef[terms] * gram[terms[0], terms]).sum(axis=0)
        run = gram[terms[0], terms[0]] * self._columns.scale[self._numbers]
        slopes[self._numbers] = rise / np.where(run > 0, run, np.inf)
        others = 1 - means[4 * k + len(self._gappy) :][: len(self._categories)]
        slopes[self._categories] = attribution[self._categories] / np.where(
            others > 0, others, np.inf
        )
        return slopes

    def predict(self, cells: Cells) -> Array:
        """Return the fitted surrogate's outputs."""
        return self._intercept + self._coef @ self._terms(cells)


class _LeastSquares:
    """The regression of a query's samples on its terms, of shape (terms, neighbours).

    Steps are fitted column by column. Whole neighbours are fitted by all columns at
    once, so they carry the noise of all, and count for less.
    """

    def __init__(
        self, paths: Paths, terms: Array, outputs: Array, owner: Array
    ) -> None:
        effects, self._owner = paths.effects(outputs), owner
        self.belongs = owner == np.arange(len(effects))[:, None]
        is_change = np.abs(effects) > _ROUNDING * np.ptp(outputs)
        self.is_read = is_change.any(axis=1) | (not paths.n_paths)

        self._steps, self._effects = terms[:, : paths.n_paths], effects
        n_whole = terms.shape[1] - paths.n_paths
        whole = np.vstack(
            [terms[:, paths.n_paths :], outputs[-1 - n_whole : -1] - outputs[-1]]
        )
        weights = np.ones(n_whole) if paths.weights is None else paths.weights
        whole -= (whole @ (weights / (weights.sum() or 1)))[:, None]
        whole *= np.sqrt(weights / len(effects))
        self._whole, self._levels = whole[:-1], whole[-1]

        self.gram = self._steps @ self._steps.T * self.belongs[owner]
        self.gram += self._whole @ self._whole.T
        self._moments = np.einsum("tp,tp->t", self._steps, effects[owner])
        self._moments += self._whole @ self._levels
        self._total = np.square(effects).sum() + self._levels @ self._levels
        self._n = terms.shape[1]

    def solve(
        self, columns: Array, is_line: Array, readout: Array
    ) -> tuple[Array, Array]:
        """Return coefficients for a mask of columns, and the errors of their readout.

        The ridge penalty grows with the misfit, so that an exact fit stays exact. A
        line's is larger, since a few extreme values could tilt it far.
        """
        kept = np.flatnonzero(columns[self._owner] & (self.gram.diagonal() > 0))
        system, moments = self.gram[kept][:, kept], self._moments[kept]
        sizes, diagonal = system.diagonal().copy(), np.diag_indices(len(kept))
        system[diagonal] += RIDGE * sizes
        explained = moments @ np.linalg.solve(system, moments)
        misfit = max(0, 1 - explained / self._total) if self._total else 0
        system[diagonal] += misfit * _SHRINKAGE * sizes / self._n
        if self._steps.size:
            system[diagonal] += misfit * _LINE_SHRINKAGE * is_line[kept]
        solved = np.linalg.solve(system, np.vstack([moments, readout[:, kept]]).T).T
        coef = np.zeros(len(self._owner))
        coef[kept] = solved[0]

        # White's estimate, with each path as one observation.
        residuals = (self._effects - self.belongs * coef @ self._steps)[
            self._owner[kept]
        ]
        scores = (
            self._steps[kept] * residuals,
            self._whole[kept] * (self._levels - coef @ self._whole),
        )
        variance = sum(np.square(solved[1:] @ part).sum(axis=1) for part in scores)
        return coef, np.sqrt(variance)
