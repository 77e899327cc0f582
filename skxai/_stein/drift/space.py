"""Coordinates, kernel features and thresholds, all learned from one sample of rows."""

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from ..._kernels import Cloud, distances_between, median_squared_distance, radial
from ..._utils.rows import dense, stack
from ..._utils.scaling import column_units
from ..._utils.typing import Array, Matrix
from .reading import Features

LANDMARKS = 200
_MAX_SPARSE_COLUMNS, _MAX_DENSE_COLUMNS = 4000, 256
# A gross outlier counts as this many standard deviations.
_REACH = 8
# The quantiles at which numbers are cut. A wide table gets only the first.
_CUTS = 0.5, 0.1, 0.9, 0.3, 0.7, 0.02, 0.98, 0.2, 0.4, 0.6, 0.8
_MAX_INDICATORS, _MAX_FLAGS = 1600, 400


class Space:
    """Columns in like units, without the sparse ones that under `least` rows have."""

    def __init__(self, sample: Features, least: float) -> None:
        numbers = np.where(np.isfinite(sample.numbers), sample.numbers, np.nan)
        self._gappy = np.flatnonzero(np.isnan(sample.numbers).any(axis=0))
        ordered, counts = np.sort(numbers, axis=0), np.isfinite(numbers).sum(axis=0)
        n_cuts = max(_MAX_INDICATORS // max(len(counts), 1), 1)
        ranks = np.outer(_CUTS[:n_cuts], counts).astype(np.intp)
        cuts = np.nan_to_num(np.take_along_axis(ordered, ranks, axis=0))
        self._center = cuts[0]
        self._units = _units(np.where(np.isnan(numbers), self._center, numbers))
        # A cut at a common value needs both of its sides.
        columns = np.broadcast_to(np.arange(len(counts)), cuts.shape)
        is_tied = (
            (numbers[:, None] == cuts).mean(axis=0) > 0.05 if n_cuts > 3 else False
        )
        below = np.where(is_tied, np.nextafter(cuts, -np.inf), cuts)
        pairs = np.unique([np.tile(columns.ravel(), 2), np.append(cuts, below)], axis=1)
        self._cut_columns, self._cuts = pairs[0].astype(np.intp), pairs[1]

        self._levels, self._words = (_commonest(X, least) for X in sample[1:])
        levels = sample.levels[:, self._levels]
        totals = abs(levels).sum(axis=0)
        self._level_units = totals / np.maximum((levels != 0).sum(axis=0), 1)
        self._amounts = np.unique(levels.indices[levels.data != 1])[:_MAX_FLAGS]

    def points(self, rows: Features) -> Matrix:
        """Return the coordinates of `rows`."""
        numbers = np.nan_to_num((rows.numbers - self._center) / self._units)
        levels = rows.levels[:, self._levels] @ sparse.diags_array(
            1 / self._level_units
        )
        levels.data = levels.data.clip(-_REACH, _REACH)
        words = rows.words[:, self._words]
        parts = [
            numbers.clip(-_REACH, _REACH),
            np.isnan(rows.numbers[:, self._gappy]),
            levels,
            # The length left by the rare words depends on who made the vocabulary.
            normalize(words) if words.shape[1] else words,
        ]
        if len(self._levels) + len(self._words) <= max(
            _MAX_DENSE_COLUMNS, numbers.shape[1]
        ):
            parts = [dense(part) for part in parts]
        return stack(parts, axis=1).astype(np.float32)

    def indicators(self, rows: Features) -> Array:
        """Return the answers to questions about one column each."""
        amounts = dense(rows.levels[:, self._levels[self._amounts]])
        answers = [
            rows.numbers[:, self._cut_columns] > self._cuts,
            np.isnan(rows.numbers[:, self._gappy]),
            dense(rows.levels[:, self._levels[:_MAX_FLAGS]]) != 0,
            np.abs(amounts) > 1.001 * self._level_units[self._amounts],
            dense(rows.words[:, self._words[:_MAX_FLAGS]]) != 0,
        ]
        return np.hstack(answers, dtype=np.float32)

    @property
    def subjects(self) -> list[Array]:
        """For each part of `Features`, the columns that its `indicators` ask about."""
        return [
            np.append(self._cut_columns, self._gappy),
            np.append(self._levels[:_MAX_FLAGS], self._levels[self._amounts]),
            self._words[:_MAX_FLAGS],
        ]


def _units(numbers: Array) -> Array:
    """Standardise a table. Pixels and embeddings keep their proportions."""
    units = column_units(numbers) if numbers.shape[1] else None
    if units is None:
        units = np.ones(numbers.shape[1])
    spreads = (numbers / units).std(axis=0)
    return units * (
        np.quantile(spreads[spreads > 0], 0.75, method="lower") if spreads.any() else 1
    )


def _commonest(X: Matrix, least: float) -> Array:
    columns, counts = np.unique(X.indices, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:_MAX_SPARSE_COLUMNS]
    return columns[order[counts[order] >= least]]


class Nystroem:
    """Features whose products are RBF kernels, as far as `landmarks` span them.

    Each kernel's gamma is one of `multiples`, over the median squared distance.
    """

    def __init__(self, landmarks: Matrix, multiples: tuple[float, ...]) -> None:
        self._landmarks = Cloud.of(dense(landmarks))
        distances = distances_between(landmarks)
        self._gammas = np.divide(multiples, median_squared_distance(distances)).tolist()
        self._maps = []
        for gamma in self._gammas:
            values, vectors = np.linalg.eigh(radial("rbf", distances, gamma))
            kept = values > 1e-4 * values[-1]
            self._maps.append(
                (vectors[:, kept] / np.sqrt(values[kept])).astype(np.float32)
            )

    def __call__(self, points: Matrix) -> list[Array]:
        distances = Cloud.of(points).distances(self._landmarks)
        pairs = zip(self._gammas, self._maps, strict=True)
        return [radial("rbf", distances, gamma) @ to_basis for gamma, to_basis in pairs]
