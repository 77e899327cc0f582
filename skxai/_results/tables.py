"""The result of explaining predictions by the columns of a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.optional import require
from .._utils.rows import take
from .._utils.tables import column_arrays, column_names
from .._utils.typing import Array, Rows
from . import bars
from .base import QueryResult
from .display import cell, named
from .drawing import FONT_SIZE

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
        The names of the columns, or of their groups.
    feature_of_column : ndarray of shape (n_columns,) or None
        With `feature_groups`, the feature that each column belongs to.
    labels : ndarray of shape (n_queries,)
        The class, or a regressor's value, that is explained.
    class_names : ndarray or None
        The names that the explainer gave to the model's columns.
    predictions : ndarray of shape (n_queries,)
        What the model predicts.
    probabilities : ndarray of shape (n_queries,) or None
        The model's probability of each of `labels`, if it gives any.
    model_output : ndarray of shape (n_queries,)
        The model's own output, in `units`, which `prediction` approximates.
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
    feature_of_column: Array | None = None
    class_names: Array | None = None
    predictions: Array | None = None
    probabilities: Array | None = None
    model_output: Array | None = None
    units: str
    queries: Rows
    #: The queries as the explainer got them, after any earlier steps of a Pipeline.
    _rows: Rows
    #: The classes, if there are two, whose attributions differ only in sign.
    _two_classes: Array | None = None

    _added_in_format = {
        2: dict.fromkeys(
            [
                "feature_of_column",
                "class_names",
                "predictions",
                "probabilities",
                "model_output",
                "_two_classes",
            ]
        )
    }

    @property
    def prediction(self) -> Array:
        """The surrogate's output for each query: its intercept plus attributions."""
        return self.intercept + self.attribution.sum(axis=1)

    def _columns(self, queries: Array) -> list[Array]:
        """Return some queries' values of each feature. A group's are described."""
        columns = column_arrays(take(self._rows, queries))
        if (owners := self.feature_of_column) is None:
            return columns
        names = list(map(str, column_names(self._rows)))
        return [
            _described(
                name, {names[j]: columns[j] for j in np.flatnonzero(owners == k)}
            )
            for k, name in enumerate(map(str, self.feature_names))
        ]

    def _values(self, queries: Array) -> Array:
        """Return some queries' cells as objects."""
        return np.array([list(each) for each in self._columns(queries)], dtype=object).T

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
        label, *details = self._outcome(query)
        name = f"query {cell(self._query_names()[query], 20)}"
        verdict = ", ".join(filter(None, [label, *details]))
        found = bars.Bars(
            f"{name}: {verdict} (R² {self.r2[query]:.2f})",
            [
                f"{cell(self.feature_names[j], 30)} = {cell(values[j], 30)}"
                for j in shown
            ],
            attribution[shown].tolist(),
            self.std_error[query, shown].tolist(),
            self.intercept[query],
            (self.prediction if self.model_output is None else self.model_output)[
                query
            ],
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
        kind: str = "waterfall",
        top: int = 10,
        label: Any = None,
        ax: Any = None,
    ) -> Any:
        """Draw each query's attributions, or a summary of many queries'.

        Parameters
        ----------
        queries : int or sequence of int, optional
            Positions of the queries to draw. By default the first five, or all of them
            for a summary.
        kind : {"waterfall", "bar", "summary"}, default="waterfall"
            A waterfall leads from the intercept to the prediction, with a step for
            each value, and a grey one for what the surrogate leaves unexplained. Bars
            all start from zero. Both show one standard error each way. A summary has
            a dot for each query and column, coloured by the value, or grey for a
            category or a gap.
        top : int, default=10
            How many columns to show.
        label : label, optional
            The one class that a summary is about. Of two classes it is the second,
            unless every query explains the first. Of more, it is the one explained
            most often, and the queries that explain another are left out.
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure of a fitting size.

        Returns
        -------
        matplotlib.axes.Axes
        """
        if kind not in {"waterfall", "bar", "summary"}:
            raise ValueError(
                f'kind must be "waterfall", "bar" or "summary", not {kind!r}.'
            )
        if label is not None and (kind != "summary" or self._is_regression):
            raise ValueError(
                'label is for the kind="summary" of a classifier. To explain another '
                "class, pass it to explain."
            )
        chosen = self._chosen(queries)
        if kind == "summary":
            chosen = np.arange(len(self)) if queries is None else chosen
            return self._summary(chosen, top, label, ax)
        groups = [self._bars(query, top) for query in chosen]
        draw = bars.draw_bars if kind == "bar" else bars.draw_waterfalls
        return draw(groups, self.labels[chosen], self.units, ax)

    @property
    def _is_regression(self) -> bool:
        return self.units == "the prediction"

    def _summary(self, chosen: Array, top: int, label: Any, ax: Any) -> Any:
        attribution, units, title = self.attribution[chosen], self.units, ""
        if not self._is_regression:
            explained = self.labels[chosen].tolist()
            classes = [each for each, _ in Counter(explained).most_common()]
            if self._two_classes is not None:
                both = self._two_classes.tolist()
                classes = both if classes == both[:1] else both[::-1]
            if (label := classes[0] if label is None else label) not in classes:
                raise ValueError(
                    f"These queries explain {classes}, and not {label!r}. Pass that "
                    "class to explain."
                )
            is_own = np.array([each == label for each in explained])
            units += " of " + named("class", cell(label, 30))
            if self._two_classes is not None:
                attribution = np.where(is_own[:, None], attribution, -attribution)
            elif not is_own.all():
                chosen, attribution = chosen[is_own], attribution[is_own]
                title = f"The {len(chosen)} of {len(is_own)} queries for this class"
        shown = np.argsort(-np.abs(attribution).mean(axis=0), kind="stable")[:top]
        columns = self._columns(chosen)
        ax = bars.draw_summary(
            [cell(self.feature_names[j], 30) for j in shown],
            attribution.T[shown],
            [columns[j] for j in shown],
            f"change in {units}",
            ax,
        )
        ax.set_title(title, size=FONT_SIZE + 1)
        return ax

    def _about(self) -> str:
        return f"Attributions: change in {self.units}"

    def _tables(self, width: int) -> Iterator[list[list[str]]]:
        for query in self._chosen(None):
            found = self._bars(query, _COLUMNS_PRINTED)
            steps = zip(*found.with_remainder()[1:4], strict=True)
            yield [
                [found.heading, "attribution"],
                ["intercept", bars.number(found.start, 3, "+")],
                *(
                    [name, f"{value:+.3g}" + f" ± {error:.2g}" * (error > found.noise)]
                    for name, value, error in steps
                ),
                ["total", bars.number(found.end, 3, "+")],
            ]


def _described(name: str, columns: dict[str, Array]) -> Array:
    """Describe each row of a group: by the flags that are set, or by every cell."""
    if len(columns) == 1:
        return next(iter(columns.values()))
    names = [each.removeprefix(f"{name}_") for each in columns]
    rows = [
        [cell(value, 20) for value in row]
        for row in zip(*columns.values(), strict=True)
    ]
    if {text for row in rows for text in row} <= {"0", "1", "False", "True"}:
        found = [
            [n for n, text in zip(names, row, strict=True) if text in {"1", "True"}]
            for row in rows
        ]
        return np.array([", ".join(flags) or "none" for flags in found], dtype=object)
    return np.array([f"({', '.join(row)})" for row in rows], dtype=object)
