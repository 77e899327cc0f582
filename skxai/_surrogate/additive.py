"""A table's surrogate: a sum of one simple function of each column.

A straight line alone misjudges skewed columns and thresholds. So a number also has
terms for its rank, for how far that is from the query's, and for differing from the
query at all. A category has a term for each common level and one for the query's own.
"""

from collections.abc import Iterator

import numpy as np

from .._utils.blocks import runs
from .._utils.threads import one_blas_thread
from .._utils.typing import Array
from .columns import Cells, Columns
from .least_squares import LeastSquares
from .paths import Paths
from .regression import effective_size, r_squared

# In ranks: further than this from the query, all values are equally far.
_REACH = 0.6
_COLUMNS_AT_ONCE = 24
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
        terms, offsets = self._terms(cells), own[:, 0] - means
        terms -= own
        effects = paths.effects(outputs)
        is_change = np.abs(effects) > _ROUNDING * np.ptp(outputs)
        is_read = is_change.any(axis=1) | (not paths.n_paths)
        parts = list(self._parts(paths, terms, effects, outputs))
        self._coef, errors = np.zeros(len(terms)), np.zeros(len(effects))

        def solve(usable: Array) -> Array:
            for run, its, part in parts:
                self._coef[its], errors[run] = part.solve(usable[run], offsets[its])
            return np.bincount(self._owner, self._coef * offsets)

        attribution = solve(is_read)
        if max_features is not None:
            places = np.argsort(-np.abs(attribution), kind="stable").argsort()
            attribution = solve(is_read & (places < max_features))

        fitted = [part.belongs * self._coef[its] @ terms[its] for _, its, part in parts]
        residuals = outputs - paths.totals(np.vstack(fitted))
        weights = paths.sample_weights()
        prediction = weights @ residuals / weights.sum()
        self._intercept = prediction - self._coef @ own[:, 0]
        return {
            "attribution": attribution,
            "std_error": errors,
            "coef": self._slopes(terms, paths.weights, attribution, means),
            "intercept": prediction - attribution.sum(),
            "r2": r_squared(outputs, residuals, weights),
            "effective_sample_size": effective_size(weights),
        }

    def _parts(
        self, paths: Paths, terms: Array, effects: Array, outputs: Array
    ) -> Iterator[tuple[slice, Array, LeastSquares]]:
        """Yield runs of columns, their terms, and their regressions.

        Only whole neighbours tie columns together. A wide table has few, so it leaves
        them out and is solved in pieces.
        """
        n, n_columns = paths.n_paths, len(effects)
        is_joint = not n or n_columns <= _COLUMNS_AT_ONCE
        n_whole = (terms.shape[1] - n) * is_joint
        # They carry the noise of every column, and so count for less than a step.
        weights = paths.weights[n : n + n_whole] / n_columns
        whole = np.vstack(
            [terms[:, n : n + n_whole], outputs[-1 - n_whole : -1] - outputs[-1]]
        )
        whole -= (whole @ (weights / (weights.sum() or 1)))[:, None]
        whole *= np.sqrt(weights)
        for run in runs(n_columns, n_columns if is_joint else _COLUMNS_AT_ONCE):
            its = np.flatnonzero((run.start <= self._owner) & (self._owner < run.stop))
            yield (
                run,
                its,
                LeastSquares(
                    terms[its, :n],
                    effects[run],
                    whole[np.append(its, -1)],
                    self._owner[its] - run.start,
                    is_line=its < len(self._numbers),
                ),
            )

    def _slopes(
        self, terms: Array, weights: Array, attribution: Array, means: Array
    ) -> Array:
        """Return the slope of the line that best fits each column's function.

        For a category it is the step from the other levels to the query's own.
        """
        k, slopes = len(self._numbers), np.zeros(len(attribution))
        curves = terms[: 4 * k].reshape(4, k, len(weights))
        # The query, where every term is 0, counts a little, in case the rest agree.
        centres = curves[0] @ weights / (weights.sum() + 1e-9)
        moments = np.einsum(
            "tjn,jn->tj", curves, (curves[0] - centres[:, None]) * weights
        )
        rise = (self._coef[: 4 * k].reshape(4, k) * moments).sum(axis=0)
        run = moments[0] * self._columns.scale[self._numbers]
        slopes[self._numbers] = rise / np.where(run > 0, run, np.inf)
        others = 1 - means[4 * k + len(self._gappy) :][: len(self._categories)]
        slopes[self._categories] = attribution[self._categories] / np.where(
            others > 0, others, np.inf
        )
        return slopes

    def predict(self, cells: Cells) -> Array:
        """Return the fitted surrogate's outputs."""
        return self._intercept + self._coef @ self._terms(cells)
