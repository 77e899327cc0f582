"""The result of explaining predictions by the columns of a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.rows import take
from .._utils.tables import column_arrays, is_missing
from .._utils.typing import Array, Rows
from . import bars
from .base import QueryResult
from .display import cell

_COLUMNS_PRINTED = 8


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TabularExplanation(QueryResult):
    """The values that some predictions rest on.

    Attributes
    ----------
    attribution : ndarray of shape (n_queries, n_features)
        How much more the surrogate outputs with the row's own value than with values
        drawn from the training data. Positive means support.
    std_error : ndarray of shape (n_queries, n_features)
        The sampling error of `attribution`.
    coef : ndarray of shape (n_queries, n_features)
        The surrogate's slope near the query, for each raw unit, or each day of a date.
        For a category, the effect of having the row's value and not another.
    intercept : ndarray of shape (n_queries,)
        The surrogate's mean output over the training data.
    r2 : ndarray of shape (n_queries,)
        The share of the variance of the samples' outputs that the surrogate explains.
    effective_sample_size : ndarray of shape (n_queries,)
        How many equally weighted samples the weighted ones are worth.
    feature_names : list
        The columns' names.
    labels : ndarray of shape (n_queries,)
        The class, or a regressor's value, that is explained.
    units : str
        What an attribution is a change in.
    queries : array-like
        The rows that were explained.
    """

    attribution: Array
    std_error: Array
    coef: Array
    intercept: Array
    r2: Array
    effective_sample_size: Array
    feature_names: list[Any]
    labels: Array
    units: str
    queries: Rows
    #: The queries as the explainer got them, after any earlier steps of a Pipeline.
    _rows: Rows

    @property
    def prediction(self) -> Array:
        """The surrogate's output for each query: its intercept plus attributions."""
        return self.intercept + self.attribution.sum(axis=1)

    def _values(self, queries: Array) -> Array:
        """Return some queries' cells as objects."""
        columns = column_arrays(take(self._rows, queries))
        return np.array([list(column) for column in columns], dtype=object).T

    def to_frame(self) -> Any:
        """Return a pandas table with one line for each query and column.

        Its columns are ``query`` (pandas index labels, or else positions), the
        ``label`` explained, ``feature``, the row's ``value``, ``attribution``,
        ``std_error`` and ``coef``. Each query's largest attributions come first.
        """
        order = np.argsort(-np.abs(self.attribution), axis=1, kind="stable")
        query, column = np.arange(len(self)).repeat(order.shape[1]), order.ravel()
        names = self._query_names()
        return require("pandas", extra="plot").DataFrame(
            {
                "query": [names[i] for i in query.tolist()],
                "label": self.labels[query],
                "feature": [self.feature_names[j] for j in column],
                "value": self._values(np.arange(len(self)))[query, column],
                "attribution": self.attribution[query, column],
                "std_error": self.std_error[query, column],
                "coef": self.coef[query, column],
            }
        )

    def _bars(self, query: int, top: int) -> bars.Bars:
        attribution, values = (
            self.attribution[query],
            self._values(np.array([query]))[0],
        )
        order = np.argsort(-np.abs(attribution), kind="stable")
        order = order[attribution[order] != 0]
        shown, rest = order[:top], order[top:]
        names = [
            f"{cell(self.feature_names[j], 26)} = "
            + ("missing" if is_missing(values[j]) else cell(values[j], 22))
            for j in shown
        ]
        found = bars.Bars(
            f"query {cell(self._query_names()[query], 20)}: "
            f"{cell(self.labels[query], 20)} (R² {self.r2[query]:.2f})",
            names,
            attribution[shown].tolist(),
            self.std_error[query, shown].tolist(),
        )
        if len(rest):
            found.names.append(f"{len(rest)} more")
            found.values.append(attribution[rest].sum())
            found.errors.append(0)
        return found

    def plot(
        self,
        queries: int | Sequence[int] | None = None,
        *,
        kind: str = "bar",
        top: int = 10,
        ax: Any = None,
    ) -> Any:
        """Draw each query's attributions, or a summary of many queries'.

        Parameters
        ----------
        queries : int or sequence of int, optional
            Positions of the queries to draw. By default the first five, or all of them
            for a summary.
        kind : {"bar", "summary"}, default="bar"
            Bars labelled with the row's own values, with one standard error each way,
            or a dot for each query and column, coloured by the value, or grey for a
            category or a gap. That is clearest with one class explained for all.
        top : int, default=10
            How many columns to show.
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure of a fitting size.

        Returns
        -------
        matplotlib.axes.Axes
        """
        chosen, label = self._chosen(queries), f"change in {self.units}"
        if kind == "bar":
            return bars.draw_bars([self._bars(i, top) for i in chosen], label, ax)
        if kind != "summary":
            raise ValueError(f'kind must be "bar" or "summary", not {kind!r}.')
        chosen = np.arange(len(self)) if queries is None else chosen
        attribution = self.attribution[chosen]
        shown = np.argsort(-np.abs(attribution).mean(axis=0), kind="stable")[:top]
        columns = column_arrays(take(self._rows, chosen))
        if self.units != "the prediction":
            classes = set(self.labels[chosen].tolist())
            one = len(classes) == 1
            label += f" of {cell(classes.pop(), 20) if one else 'the class explained'}"
        return bars.draw_summary(
            [cell(self.feature_names[j], 30) for j in shown],
            attribution.T[shown],
            [columns[j] for j in shown],
            label,
            ax,
        )

    def _about(self) -> str:
        return f"Attributions: change in {self.units}"

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        for query in self._chosen(None):
            heading, *parts = self._bars(query, _COLUMNS_PRINTED)
            yield [
                [heading, "attribution"],
                ["intercept", f"{self.intercept[query]:+.3g}"],
            ] + [
                [name, f"{value:+.3g}" + f" ± {error:.2g}" * (error > 0)]
                for name, value, error in zip(*parts, strict=True)
            ]
