"""How the output changes as one column of a query runs over its training values.

An attribution compares the query's value with all the training values, while its
neighbours hold only nearby ones. So the model is asked about the rest by *probes*: the
query with one cell replaced by a knot. They trace each column's ceteris paribus
profile, whose training mean is exact for a linear model and rests on no extrapolation.
"""

from typing import Protocol

import numpy as np

from .._utils.typing import Array
from .columns import Cells, Columns
from .knots import Knots
from .paths import differs


class Curves(Protocol):
    """One function of each column, which the surrogate scales and then corrects."""

    #: The scale that the surrogate keeps unless the samples say otherwise.
    prior: float
    #: For each column, over the training rows.
    mean: Array
    variance: Array
    #: The standard error of `mean`.
    error: Array

    def __call__(self, cells: Cells) -> Array:
        """Return shape (columns, rows)."""


def probe_samples(knots: Knots, first: int, own: int, out: Array) -> None:
    """Write the probes' sources to `out`, where the knots start at row `first`."""
    columns, rows = np.nonzero(knots.is_knot)
    out[:] = own
    out[columns, np.arange(len(columns))] = first + rows


class Profiles:
    """The curves through the `changes` that probes make in one query's output."""

    prior = 1.0

    def __init__(self, columns: Columns, query: Cells, changes: Array) -> None:
        self._knots, self._query = (knots := columns.knots), query
        self._heights = knots.to_heights(changes)
        mean = knots.mean(self._heights)
        self.variance = knots.mean(np.square(self._heights - mean[:, None]))
        self.error = knots.error(self._heights)
        #: For each group, its rows of `Cells.members` and their slopes.
        self._trends = {}
        for j, group in columns.groups.items():
            heights = self._heights[j, : len(group.knots)]
            slopes, heights[:], self.error[j] = group.split(heights)
            self._trends[j] = columns.member_owners == j, slopes
            mean[j] = heights @ group.shares  # as the trend's mean is 0
        # Rows that have the query's own value change nothing, whatever the knots say.
        self.mean = mean - columns.ties(query) * self._interpolate(query)[:, 0]

    def _interpolate(self, cells: Cells) -> Array:
        found = self._knots.interpolate(self._heights, cells.values, cells.places)
        for j, (members, slopes) in self._trends.items():
            found[j] += slopes @ cells.members[members]
        return found

    def __call__(self, cells: Cells) -> Array:
        return self._interpolate(cells) * differs(cells.values, self._query)


class Lines:
    """Standardised numbers, for a model that may see only its user's own samples."""

    prior = 0.0

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.mean = self.error = np.zeros(len(columns.names))
        self.variance = np.ones(len(columns.names))

    def __call__(self, cells: Cells) -> Array:
        columns = self._columns
        lines = (cells.values - columns.mean[:, None]) / columns.scale[:, None]
        lines[np.isnan(lines) | columns.is_category[:, None]] = 0
        return lines
