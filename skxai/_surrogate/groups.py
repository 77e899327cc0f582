"""Columns that move together, such as the one-hot columns of a category.

A group counts as one category, whose levels are the combinations that training rows
have. So no sample ever holds another. Where they are too many to probe, as for
coordinates, some rows stand for those nearest to them, and a linear trend in the
group's columns covers the difference.
"""

from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from .._utils.typing import Array

_FLAGS_PER_CATEGORY = 8
# The rows that tell how many each knot stands for, and those that give numbers a rank.
_COUNTED_ROWS, _RANKED_ROWS = 8192, 1024


def column_position(column: Any, names: list[Any], parameter: str) -> int:
    """Find a column that the user gave by name or by position."""
    if np.array(column).dtype.kind in "iu" and column in range(-len(names), len(names)):
        return int(column) % len(names)
    if isinstance(column, str) and column in names:
        return names.index(column)
    raise ValueError(f"{parameter}: X has no column {column!r}.")


def name_features(groups: Any, names: list[Any]) -> tuple[list[Any], Array]:
    """Return the features' names, and the feature that each column belongs to.

    A feature is a group or a column outside any, in the order of their first columns.
    """
    groups = {} if groups is None else groups
    named = (
        groups.items() if isinstance(groups, Mapping) else ((None, g) for g in groups)
    )
    leaders, features = np.arange(len(names)), list(names)
    seen: set[int] = set()
    for name, group in named:
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise ValueError(
                f"feature_groups: each group must be a list of columns, not {group!r}."
            )
        for column in (group := list(group)):
            is_label = not isinstance(column, str) and column in names
            if is_label and names.index(column) != column:
                raise ValueError(
                    f"feature_groups: {column} is both a position and another column's "
                    "label. Give the columns names, as with X.rename(columns=str)."
                )
        members = sorted({column_position(c, names, "feature_groups") for c in group})
        if not members:
            raise ValueError(f"feature_groups: the group {name or '[]'} is empty.")
        if repeated := seen.intersection(members):
            raise ValueError(
                f"feature_groups: column {names[min(repeated)]!r} is in two groups."
            )
        seen.update(members)
        leaders[members] = members[0]
        own = [str(names[j]) for j in members]
        features[members[0]] = _name_of(own) if name is None else name
    firsts, owners = np.unique(leaders, return_inverse=True)
    features = [features[j] for j in firsts]
    for j in owners[sorted(seen)]:
        if features.count(features[j]) > 1:
            raise ValueError(
                f"feature_groups: two features would be called {features[j]!r}. Pass "
                "a dict that gives each group a name of its own."
            )
    return features, owners


def _name_of(columns: list[str]) -> str:
    """Call town_Ayr and town_Cork "town", and others by all their names."""
    by_place = zip(*(name.split("_")[:-1] for name in columns), strict=False)
    shared = [words[0] for words in takewhile(lambda w: len(set(w)) == 1, by_place)]
    return "_".join(shared).rstrip("_") or " + ".join(columns)


def _hashes(cells: Array) -> Array:
    """Give each combination in `cells`, of shape (columns, rows), a number."""
    hashes = np.zeros(cells.shape[1], np.uint64)
    for column in cells:
        hashes ^= np.where(np.isnan(column), np.nan, column + 0.0).view(np.uint64)
        for shift in 32, 29:
            hashes ^= hashes >> np.uint64(shift)
            hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes


class ColumnGroup:
    """One group, from its encoded training `cells` of shape (columns, rows)."""

    def __init__(self, cells: Array, is_category: Array, n_knots: int) -> None:
        self._keys, firsts, inverse, counts = np.unique(
            _hashes(cells), True, True, True
        )
        # Levels are numbered as they first occur, so that units change nothing.
        self._codes = firsts.argsort().argsort()
        codes, n = self._codes[inverse], cells.shape[1]
        self._numbers = np.flatnonzero(~is_category)
        self._gappy = np.flatnonzero(np.isnan(cells).any(axis=1))
        self._flags = [
            (j, level)
            for j in np.flatnonzero(is_category)
            for level in np.argsort(
                -np.bincount(cells[j].astype(np.intp)), kind="stable"
            )[:_FLAGS_PER_CATEGORY]
        ]
        terms = np.ma.masked_invalid(self._raw_terms(cells))
        self._mean = terms.mean(axis=1).filled(0)[:, None]
        self._scale = terms.std(axis=1).filled(0)[:, None]
        self._scale[self._scale == 0] = np.inf

        is_complete = len(firsts) <= (n_knots := max(n_knots, 3 * len(cells)))
        shuffled = np.random.default_rng(0).permutation(n)
        # The extremes are knots, so that the trend need not reach out to an outlier.
        extremes = np.append(terms.argmin(axis=1), terms.argmax(axis=1))
        rows = firsts if is_complete else np.append(shuffled[:n_knots], extremes)
        self._sorted = np.sort(cells[self._numbers][:, shuffled[:_RANKED_ROWS]], axis=1)
        #: The codes of the knots in increasing order, and their `terms`.
        self.knots, at = np.unique(codes[rows], return_index=True)
        self.at_knots = self.terms(cells[:, rows[at]])
        self._knot_positions = self._positions(cells[:, rows[at]])
        own = counts[inverse[rows[at]]]
        others = shuffled[~np.isin(codes[shuffled], self.knots)][:_COUNTED_ROWS]
        nearest = self.nearest(cells[:, others])
        between = np.bincount(nearest, minlength=len(own)) / max(len(others), 1)
        self._between = between * (1 - own.sum() / n)
        #: The share of the training rows that each knot stands for.
        self.shares = own / n + self._between
        centred = self.at_knots - (self.at_knots @ self.shares)[:, None]
        roots = np.sqrt(self.shares)
        self._readout = np.linalg.pinv((centred * roots).T, 1e-7) * roots

    def _raw_terms(self, cells: Array) -> Array:
        flags = [cells[j] == level for j, level in self._flags]
        return np.vstack([cells[self._numbers], np.isnan(cells[self._gappy]), *flags])

    def terms(self, cells: Array) -> Array:
        """Return the standardised numbers and flags in which the trend is linear."""
        return np.nan_to_num((self._raw_terms(cells) - self._mean) / self._scale)

    def codes(self, cells: Array) -> Array:
        """Look combinations up. An unseen one has the same code in every call."""
        hashes = _hashes(cells)
        found = np.searchsorted(self._keys[:-1], hashes)
        unseen = len(self._keys) + (hashes >> np.uint64(33)).astype(np.int64)
        return np.where(self._keys[found] == hashes, self._codes[found], unseen)

    def _positions(self, cells: Array) -> Array:
        """Return a point for each row, from ranks, which no outlier stretches."""
        points = self._raw_terms(cells)
        for known, column in zip(self._sorted, points, strict=False):
            counts = known.searchsorted(column) + known.searchsorted(column, "right")
            column[:] = counts / len(known)
        return points.T

    def nearest(self, cells: Array) -> Array:
        """Return the position of the knot that is nearest to each row."""
        if not cells.size:
            return np.zeros(0, np.intp)
        return pairwise_distances_argmin(self._positions(cells), self._knot_positions)

    def split(self, heights: Array) -> tuple[Array, Array, float]:
        """Split a function at the knots into its trend's slopes and the rest.

        Also return the standard error of its training mean.
        """
        slopes = self._readout @ (heights - heights @ self.shares)
        rest = heights - slopes @ self.at_knots
        error = np.linalg.norm((rest - rest @ self.shares) * self._between)
        return slopes, rest, float(error)
