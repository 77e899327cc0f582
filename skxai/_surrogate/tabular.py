"""LIME for tables, with neighbours drawn from the data's own density."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from .._results import TabularExplanation
from .._utils.parallel import map_blocks
from .._utils.rows import n_rows, take
from .._utils.sklearn_private import Interval, StrOptions
from .._utils.tables import column_names, concatenate, declared_categories, gather
from .._utils.typing import Array, Estimator, Rows
from ..metrics._deletion import table_gaps
from ..metrics._recoding import check_recoding
from .additive import AdditiveSurrogate
from .base import SurrogateExplainer, finite_log_odds
from .columns import Cells, Columns
from .density import Neighbourhoods, as_drawn
from .paths import Paths
from .profiles import probe_samples

_MAX_COLUMNS = 2000
_NO_TEXT = (
    "LimeTabularExplainer needs a table of columns, not raw text or records. For "
    "text, KSDExplainer and InfluenceExplainer find the training examples behind a "
    "prediction."
)


class _Block(NamedTuple):
    """Some queries, and the plans for their samples."""

    #: The rows that the samples' cells come from, as the user holds them and encoded.
    table: Rows
    cells: Cells
    #: Each query's row in the table, and its paths.
    paths: dict[int, Paths]


class LimeTabularExplainer(OneToOneFeatureMixin, SurrogateExplainer):
    """Find the columns of a table that a prediction rests on.

    The model is called on neighbours of each query, and a sum of one simple function
    for each column is fitted to its outputs (Ribeiro, Singh and Guestrin 2016). As
    Kleinlein et al. (2022) propose, the neighbours come from an estimate of the data's
    density, so that they resemble real rows. From each, the samples walk to the query
    one column at a time, which tells correlated columns apart.

    The model gets rows with the container, column names and dtypes of yours, so a whole
    Pipeline is explained in its raw columns. Missing is a value like any other.

    Parameters
    ----------
    estimator : estimator, Pipeline, skorch net or callable
        The model. A callable maps a batch to shape (n,), a regression, or to
        (n, classes).
    sampler : {"density", "independent"} or callable, default="density"
        Where neighbours come from. ``"independent"`` draws each column on its own, as
        classic LIME does. A callable maps ``(query, n_samples, generator)`` to rows,
        where `query` is a table of one row. Its rows are used as they are.
    kernel_width : float or "auto", default="auto"
        A row at distance D counts as exp(-D² / kernel_width²). D is the root mean
        square difference in the columns' normal scores, so typical rows are about 1.4
        apart. ``"auto"`` reaches each query's nearest 30% of the density.
    n_samples : int or "auto", default="auto"
        Model calls for each query. ``"auto"`` is 4,096 and 8 for each column, or 16
        for each column if that is more.
    max_features : int, optional
        Keep only this many of each query's strongest columns, and refit with them.
    categorical_features : sequence of int or str, optional
        Positions or names of columns whose numbers are codes for categories. Strings
        and category dtypes need not be listed.
    output : {"log_odds", "probability"}, default="log_odds"
        What to explain of a classifier. Effects add up better in log-odds.
    output_index : int, optional
        Which output or label to explain, of a model with several. With it, the
        columns of a callable are outputs, and not classes.
    memory : str or joblib.Memory, optional
        Where to cache the model's outputs for samples that it has seen.
    batch_size : int, optional
        Samples for each model call. By default, as many as make 4 MB, so that
        several queries share a call.
    n_jobs : int, optional
        Workers, over blocks of queries.
    random_state : int, RandomState or None, default=0
        Seeds the samples.
    verbose : int, default=0
        Whether to show progress.

    Attributes
    ----------
    estimator_ : estimator or callable
        The model that is explained.
    X_train_ : array-like
        The rows given to `fit`.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if `X` was a frame with string names.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skxai import LimeTabularExplainer
    >>> X, _ = load_iris(return_X_y=True)
    >>> explainer = LimeTabularExplainer(lambda X: 3 * X[:, 0] - X[:, 2]).fit(X)
    >>> explainer.explain(X[:1]).coef.round(3)
    array([[ 3.,  0., -1.,  0.]])
    """

    _parameter_constraints = SurrogateExplainer._parameter_constraints | {
        "sampler": [StrOptions({"density", "independent"}), callable],
        "max_features": [Interval(Integral, 1, None, closed="left"), None],
        "categorical_features": ["array-like", None],
    }

    def __init__(
        self,
        estimator: Estimator,
        *,
        sampler: str | Callable[[Rows, int, np.random.Generator], Rows] = "density",
        kernel_width: float | str = "auto",
        n_samples: int | str = "auto",
        max_features: int | None = None,
        categorical_features: Sequence[int | str] | None = None,
        output: str = "log_odds",
        output_index: int | None = None,
        memory: Any = None,
        batch_size: int | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.sampler = sampler
        self.kernel_width = kernel_width
        self.n_samples = n_samples
        self.max_features = max_features
        self.categorical_features = categorical_features
        self.output = output
        self.output_index = output_index
        self.memory = memory
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _check_rows(self, X: Rows) -> None:
        shape = getattr(X, "shape", None)
        if isinstance(X, list) or (shape and len(shape) == 1 and _is_text(X)):
            raise ValueError(_NO_TEXT)
        if shape is None or len(shape) != 2:
            raise ValueError(
                f"X must be a table with two axes, but has shape {shape}. Reshape "
                "your data, or for images use LimeImageExplainer."
            )
        if shape[1] > _MAX_COLUMNS:
            raise ValueError(
                f"X has {shape[1]} columns, and the limit is {_MAX_COLUMNS}. Explain "
                "the Pipeline from its raw columns, or use an example explainer."
            )

    def _fit(self, X: Rows) -> None:
        n_columns = X.shape[1]
        self._n_samples = (
            max(4096 + 8 * n_columns, 16 * n_columns)
            if isinstance(self.n_samples, str)
            else self.n_samples
        )
        if self._n_samples <= 2 * n_columns:
            raise ValueError(
                f"n_samples={self.n_samples} is too few for {n_columns} columns. Use "
                f'more than {2 * n_columns}, or "auto".'
            )
        self._columns = Columns(X, self._is_category(X), self._n_samples)
        if self._columns.is_category.all() and not len(self._columns.common):
            raise ValueError(_NO_TEXT)
        knots = self._columns.knots
        if callable(self.sampler) and (names := self._columns.ruled_by_outliers()):
            warnings.warn(
                f"Gross outliers set the training mean of {names}. The model sees only "
                "your sampler's rows, so these columns' attributions extend a local "
                'line to that mean. Use sampler="density", or clean the rows first.',
                stacklevel=2,
            )
        self._reference = concatenate(
            take(X, self._columns.rows), gather(X, knots.rows)
        )
        self._n_probes = 0 if callable(self.sampler) else int(knots.is_knot.sum())
        self._neighbourhoods = Neighbourhoods(
            self._columns,
            max(self._n_samples - self._n_probes, n_columns + 1),
            self._seed,
            independent=self.sampler != "density",
        )

    def _is_category(self, X: Rows) -> Array:
        mask, names = declared_categories(X).copy(), column_names(X)
        given = self.categorical_features
        for column in [] if given is None else given:
            if isinstance(column, str) and column in names:
                mask[names.index(column)] = True
            elif np.array(column).dtype.kind in "iu" and column in range(
                -len(names), len(names)
            ):
                mask[int(column)] = True
            else:
                raise ValueError(f"categorical_features: X has no column {column!r}.")
        return mask

    def _call_model(self, table: Rows, sources: Array, targets: Array) -> Array:
        def call(sources: Array, targets: Array) -> Array:
            return self._outputs(gather(table, sources.T), targets[:, None])[:, 0]

        def call_on_all() -> Array:
            blocks = map_blocks(call, sources, targets, size=self._rows_per_call)
            return np.concatenate(list(blocks))

        return self._cached(call_on_all, table, sources, targets, self.output)

    @property
    def _rows_per_call(self) -> int:
        return self.batch_size or self._model.rows_per_call(8 * self.n_features_in_)

    def _plan(self, queries: Rows) -> _Block:
        columns, n, parts = self._columns, n_rows(self._reference), [queries]
        if callable(self.sampler):
            for i in range(n_rows(queries)):
                rng = np.random.default_rng(self._seed)
                rows = self.sampler(
                    take(queries, slice(i, i + 1)), self._n_samples, rng
                )
                parts.append(self._check_queries(rows))
        table = concatenate(self._reference, *parts)
        new = columns.encode(take(table, slice(n, None)))
        cells = Cells.join(columns.reference, columns.at_knots, new)
        ends, paths = n + np.cumsum([n_rows(part) for part in parts]), {}
        for i, own in enumerate(range(n, ends[0])):
            query = cells.take([own])
            if callable(self.sampler):
                rows = np.arange(ends[i], ends[i + 1])
                paths[own] = as_drawn(columns, cells, rows, query, self.kernel_width)
            else:
                paths[own] = self._neighbourhoods.paths(query, self.kernel_width)
        return _Block(table, cells, paths)

    def _samples(self, block: _Block) -> list[Array]:
        """Return the sources of each query's probes, its paths' samples and itself."""
        knots, first = self._columns.knots, len(self._columns.rows)
        return [
            np.vstack(
                [probe_samples(knots, first, own)[: self._n_probes], paths.samples(own)]
            )
            for own, paths in block.paths.items()
        ]

    def _explain_block(
        self, queries: Rows, targets: Array, *, at: Cells | None
    ) -> list[dict[str, Array]]:
        """Describe each query's surrogate, with its outputs for the rows `at`."""
        block, found = self._plan(queries), []
        samples = self._samples(block)
        sizes = np.array([len(sources) for sources in samples])
        outputs = self._call_model(
            block.table, np.vstack(samples), targets.repeat(sizes)
        )
        for (own, paths), output in zip(
            block.paths.items(), np.split(outputs, sizes.cumsum()[:-1]), strict=True
        ):
            probed, walked = np.split(finite_log_odds(output), [self._n_probes])
            query, neighbours = (
                block.cells.take([own]),
                block.cells.gather(paths.neighbours),
            )
            surrogate = AdditiveSurrogate(self._columns, query, probed - walked[-1])
            found.append(surrogate.fit(paths, neighbours, walked, self.max_features))
            if at is not None:
                found[-1]["outputs"] = surrogate.predict(at)
        return found

    def _explain(self, X: Rows, y: Rows, at: Cells | None = None) -> dict[str, Array]:
        targets = self._targets(X, self._one_column(y), self._rows_per_call)
        check_recoding(self._model, X, self._reference, targets)
        blocks: Iterator[list[dict[str, Array]]] = map_blocks(
            partial(self._explain_block, at=at),
            X,
            targets,
            size=max(1, self._rows_per_call // self._n_samples),
            n_jobs=self.n_jobs,
            prefer=self._preferred_workers(n_rows(X) > 4),
            progress="explain" if self.verbose else None,
        )
        found = [one for block in blocks for one in block]
        fields = {name: np.array([one[name] for one in found]) for name in found[0]}
        return fields | {"labels": self._model.decode(targets)}

    def explain(self, X: Rows, y: Rows = None) -> TabularExplanation:
        """Attribute each prediction to the values in its row.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The queries, in the form of the training rows.
        y : label or array-like of shape (n_queries,), optional
            The class to explain for each query. By default, the predicted one.

        Returns
        -------
        TabularExplanation
        """
        X = self._check_queries(X)
        return TabularExplanation(
            feature_names=list(self._columns.names),
            units=self._units,
            queries=X,
            _rows=X,
            **self._explain(X, y),
        )

    def transform(self, X: Rows, y: Rows = None) -> Array:
        """Return each value's attribution. Positive means support.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The queries, in the form of the training rows.
        y : label or array-like of shape (n_queries,), optional
            The class to explain for each query. By default, the predicted one.

        Returns
        -------
        ndarray of shape (n_queries, n_features)
        """
        return self.explain(X, y).attribution

    def score(self, X: Rows, y: Rows = None) -> float:
        """Return the `skxai.metrics.deletion_gap` of the predicted classes.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            Queries, best held out from `fit`.
        y : ignored

        Returns
        -------
        float
        """
        why = self.explain(X)
        targets = self._model.encode(why.labels)
        gaps = table_gaps(
            self._model, why.queries, why.attribution, targets, self.X_train_
        )
        return float(gaps.mean())

    def sample(self, X: Rows) -> Rows:
        """Return the samples that the model is called on.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The queries.

        Returns
        -------
        array-like, sparse matrix or data frame
            Each query's samples and then itself, in the form of the training rows.
        """
        block = self._plan(self._check_queries(X))
        return gather(block.table, np.vstack(self._samples(block)).T)

    def surrogate_outputs(self, X: Rows, rows: Rows, y: Rows = None) -> Array:
        """Evaluate each query's surrogate on other rows, to see how far it holds.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame
            The queries.
        rows : array-like, sparse matrix or data frame
            Where to evaluate their surrogates.
        y : label or array-like of shape (n_queries,), optional
            The class to explain for each query. By default, the predicted one.

        Returns
        -------
        ndarray of shape (n_queries, n_rows)
            In the units of the attributions.
        """
        X, rows = self._check_queries(X), self._check_queries(rows)
        return self._explain(X, y, self._columns.encode(rows))["outputs"]


def _is_text(X: Rows) -> bool:
    return any(isinstance(cell, str) for cell in np.asarray(X)[:10])
