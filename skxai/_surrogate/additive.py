"""A table's surrogate: a sum of one simple function of each column.

Each function starts from the column's profile through the query (see `profiles`), and
the neighbours correct it for interactions. For that, a number has terms for its rank,
for how far that is from the query's, and for differing from the query at all. A
category has a term for each common level and one for the query's own. All of these are
bounded, so no outlier can stretch them.
"""

from collections.abc import Iterator

import numpy as np

from .._utils.blocks import runs
from .._utils.threads import one_blas_thread
from .._utils.typing import Array
from .base import finite_log_odds
from .columns import Cells, Columns
from .least_squares import LeastSquares
from .paths import Paths
from .plans import Plan
from .profiles import Curves, Lines, Profiles
from .regression import effective_size, r_squared

# In ranks: further than this from the query, all values are equally far.
_REACH = 0.6
_COLUMNS_AT_ONCE = 24
# A net in single precision may give one row slightly different outputs.
_ROUNDING = 1e-6
# A term from 0 to 1 that varies less among a user's samples is too uncertain to extend.
_LEAST_SD = 0.01
# In neighbours. A curve's scale also holds for values that are far from all of them.
_CURVE_SHRINKAGE = 100
# The width of a slope's kernel, in distances to the nearest tenth of the other values.
_SLOPE_WIDTH = 3


@one_blas_thread()
def fit_surrogates(
    columns: Columns,
    plan: Plan,
    outputs: Array,
    max_features: int | None,
    at: Cells | None,
) -> list[dict[str, Array]]:
    """Describe each planned query's surrogate, with its outputs for the rows `at`."""
    found, by_query = [], np.split(outputs, plan.sizes.cumsum()[:-1])
    for (own, paths), output in zip(plan.paths.items(), by_query, strict=True):
        probed, walked = np.split(finite_log_odds(output), [-paths.n_samples])
        query, neighbours = (
            plan.cells.take([own]),
            columns.gather(plan.cells, paths.neighbours),
        )
        surrogate = AdditiveSurrogate(columns, query, probed - walked[-1])
        fields = surrogate.fit(paths, neighbours, walked, max_features)
        fields |= {"model_output": walked[-1], "unclipped": output[-1]}
        found.append(
            fields if at is None else fields | {"outputs": surrogate.predict(at)}
        )
    return found


class AdditiveSurrogate:
    """The surrogate around one query.

    `changes` are what the probes add to the query's output, and may be empty.
    """

    def __init__(self, columns: Columns, query: Cells, changes: Array) -> None:
        self._columns, self._query, self._changes = columns, query, changes
        self._curves: Curves = (
            Profiles(columns, query, changes) if len(changes) else Lines(columns)
        )
        self._numbers = np.flatnonzero(~columns.is_category)
        self._categories = np.flatnonzero(columns.is_category)
        self._gappy = np.flatnonzero(
            (columns.missing_share > 0) | np.isnan(query.values[:, 0])
        )
        own = np.column_stack([self._categories, query.values[self._categories, 0]])
        is_other = columns.common[:, 1] != query.values[columns.common[:, 0], 0]
        self._levels = np.vstack([own.astype(np.intp), columns.common[is_other]])
        # Without probes, a group's trend comes from the regression too.
        self._members = slice(0 if len(changes) else None)
        members = columns.member_owners[self._members]
        self._n_unbounded = len(columns.names) + len(members)
        #: The column that each term belongs to.
        self._owner = np.concatenate(
            [
                np.arange(len(columns.names)),
                members,
                np.tile(self._numbers, 3),
                self._gappy,
                self._levels[:, 0],
            ]
        )

    def _terms(self, cells: Cells) -> Array:
        """Return shape (terms, rows)."""
        ranks = cells.ranks[self._numbers]
        gaps = np.abs(ranks - self._query.ranks[self._numbers])
        return np.concatenate(
            [
                self._curves(cells),
                cells.members[self._members],
                ranks,
                np.minimum(gaps, _REACH),
                gaps > 0,
                np.isnan(cells.values[self._gappy]),
                cells.values[self._levels[:, 0]] == self._levels[:, 1:],
            ]
        )

    def _training_means(self) -> Array:
        columns, numbers = self._columns, self._numbers
        return np.concatenate(
            [
                self._curves.mean,
                np.zeros(len(columns.member_owners[self._members])),
                np.full(len(numbers), 0.5),
                *(mean[numbers] for mean in columns.mean_gaps(self._query, _REACH)),
                columns.missing_share[self._gappy],
                [columns.shares[j].get(code, 0) for j, code in self._levels.tolist()],
            ]
        )

    def fit(
        self, paths: Paths, cells: Cells, outputs: Array, max_features: int | None
    ) -> dict[str, Array]:
        """Fit to the outputs for `paths`, whose neighbours are `cells`."""
        knots, probed = self._columns.knots, self._columns.at_knots
        terms = self._terms(Cells.join(cells, probed, self._query))
        own = terms[:, -1].copy()
        terms -= own[:, None]
        terms, at_knots = np.split(terms[:, :-1], [len(paths.weights)], axis=1)
        offsets = own - self._training_means()
        effects = paths.effects(outputs)
        is_read = self._is_read(effects, paths.at_starts(outputs))
        parts = list(self._parts(paths, terms, effects, outputs))
        self._coef, errors = np.zeros(len(terms)), np.zeros(len(effects))

        def solve(usable: Array) -> Array:
            for run, its, part in parts:
                self._coef[its], errors[run] = part.solve(usable[run], offsets[its])
            return np.bincount(self._owner, self._coef * offsets)

        def by_column(terms: Array) -> Array:
            return np.vstack(
                [part.belongs * self._coef[its] @ terms[its] for _, its, part in parts]
            )

        attribution = solve(is_read)
        if max_features is not None:
            places = np.argsort(-np.abs(attribution), kind="stable").argsort()
            attribution = solve(is_read & (places < max_features))

        fitted = by_column(terms)
        totals, weights = paths.totals(fitted), paths.sample_weights()
        if len(self._changes):
            outputs = np.append(outputs, outputs[-1] + self._changes)
            totals = np.append(totals, by_column(at_knots)[knots.is_knot])
            # A gross outlier would be most of the variance, and make any fit look good.
            is_usual = knots.outlier_sides(probed.values) == 0
            weights = np.append(weights, is_usual[knots.is_knot])
        residuals = outputs - totals
        prediction = weights @ residuals / weights.sum()
        self._intercept = prediction - self._coef @ own
        return {
            "attribution": attribution,
            "std_error": np.hypot(
                errors, self._coef[: len(errors)] * self._curves.error
            ),
            "coef": self._slopes(cells, fitted, paths.weights, attribution),
            "intercept": prediction - attribution.sum(),
            "r2": r_squared(outputs, residuals, weights),
            "effective_sample_size": effective_size(weights),
        }

    def _is_read(self, effects: Array, starts: Array) -> Array:
        """Mask the columns that changed the output, given it at the paths' starts."""
        if not len(starts):
            return np.ones(len(effects), dtype=bool)
        changes = np.hstack([effects, self._columns.knots.to_heights(self._changes)])
        return (np.abs(changes) > _ROUNDING * np.ptp(starts)).any(axis=1)

    def _parts(
        self, paths: Paths, terms: Array, effects: Array, outputs: Array
    ) -> Iterator[tuple[slice, Array | slice, LeastSquares]]:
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
        if not n:
            bounded = whole[self._n_unbounded : -1]
            bounded[np.square(bounded).sum(axis=1) < _LEAST_SD**2 * weights.sum()] = 0
        prior, stiffness = np.zeros((2, len(terms)))
        prior[:n_columns] = self._curves.prior
        stiffness[:n_columns] = _CURVE_SHRINKAGE * self._curves.variance * bool(n)
        for run in runs(n_columns, n_columns if is_joint else _COLUMNS_AT_ONCE):
            is_own = (run.start <= self._owner) & (self._owner < run.stop)
            its = slice(None) if is_joint else np.flatnonzero(is_own)
            yield (
                run,
                its,
                LeastSquares(
                    terms[its, :n],
                    effects[run],
                    whole if is_joint else whole[np.append(is_own, True)],
                    self._owner[its] - run.start,
                    prior[its],
                    stiffness[its],
                ),
            )

    def _slopes(
        self, cells: Cells, fitted: Array, weights: Array, attribution: Array
    ) -> Array:
        """Return the slope of the line through the query that best fits each function.

        For a category it is the step from the other levels to the query's own.
        """
        numbers, own = self._numbers, self._query.values[:, 0]
        steps, rises = cells.values[numbers] - own[numbers, None], fitted[numbers]
        for j in np.flatnonzero(np.isnan(own[numbers])):
            # A missing value has no place on a line, so the neighbours' median serves.
            row = cells.values[numbers[j]]
            middle = np.argsort(row)[np.count_nonzero(~np.isnan(row)) // 2]
            steps[j], rises[j] = row - row[middle], rises[j] - rises[j, middle]
        steps[np.isnan(steps)] = 0
        sizes = np.sort(np.abs(steps), axis=1)
        n_steps = np.count_nonzero(sizes, axis=1)
        near = sizes[np.arange(len(sizes)), -1 - 9 * (n_steps - 1).clip(0) // 10]
        steps /= np.where(near > 0, near, 1)[:, None]
        steps[np.abs(steps) > 10 * _SLOPE_WIDTH] = 0
        weighted = steps * weights * np.exp(-np.square(steps / _SLOPE_WIDTH))
        spread, rise = (np.einsum("jn,jn->j", weighted, x) for x in (steps, rises))

        slopes = np.zeros(len(own))
        slopes[numbers] = rise / np.where(spread > 0, spread * near, np.inf)
        for k, code in self._levels[: len(self._categories)].tolist():
            others = 1 - self._columns.shares[k].get(code, 0)
            slopes[k] = attribution[k] / (others or np.inf)
        return slopes

    def predict(self, cells: Cells) -> Array:
        """Return the fitted surrogate's outputs."""
        return self._intercept + self._coef @ self._terms(cells)
