"""LIME for tables, with neighbours drawn from the data's own density."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.base import OneToOneFeatureMixin

from .._results import TabularExplanation
from .._utils.blocks import spare_memory
from .._utils.parallel import map_blocks, stages
from .._utils.rows import n_rows, take
from .._utils.sklearn_private import Interval, StrOptions
from .._utils.tables import column_names, declared_categories
from .._utils.typing import Array, Estimator, Rows
from ..metrics._deletion import table_gaps
from ..metrics._recoding import check_recoding
from .additive import fit_surrogates
from .base import CLASS_NAMES, SurrogateExplainer
from .columns import Cells, Columns
from .groups import column_position
from .plans import Plan, Planner

_MAX_COLUMNS = 2000
# Queries are joined to the training rows and encoded at least this many at a time.
_QUERIES_AT_ONCE = 16
# Fewer would not repay the milliseconds that setting memory aside takes.
_MANY_QUERIES = 64
_NO_TEXT = (
    "LimeTabularExplainer needs a table of columns, not raw text or records. For "
    "text, KSDExplainer and InfluenceExplainer find the training examples behind a "
    "prediction."
)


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
    feature_groups : dict or list of lists, optional
        Columns that move together and are reported as one feature, such as the one-hot
        columns of a category. It maps each group's name to its columns' names or
        positions. In a list, groups are named after their columns.
    output : {"log_odds", "probability"}, default="log_odds"
        What to explain of a classifier. Effects add up better in log-odds.
    class_names : sequence or dict, optional
        Names for a callable's columns, or for a model's classes 0, 1 and so on.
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
        "feature_groups": [Mapping, list, tuple, None],
        "class_names": CLASS_NAMES,
    }
    _added_in_format = {2: {"feature_groups": None, "class_names": None}}

    def __init__(
        self,
        estimator: Estimator,
        *,
        sampler: str | Callable[[Rows, int, np.random.Generator], Rows] = "density",
        kernel_width: float | str = "auto",
        n_samples: int | str = "auto",
        max_features: int | None = None,
        categorical_features: Sequence[int | str] | None = None,
        feature_groups: Any = None,
        output: str = "log_odds",
        class_names: Sequence[Any] | Mapping[int, Any] | None = None,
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
        self.feature_groups = feature_groups
        self.output = output
        self.class_names = class_names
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
        with stages("fit", 2, self.verbose) as begin:
            begin("columns")
            self._columns = Columns(
                X, self._is_category(X), self.feature_groups, self._n_samples
            )
            self._check_cells(X)
            begin("density")
            self._planner = Planner(
                X, self._columns, self._n_samples, self._seed, self.sampler
            )

    def _is_category(self, X: Rows) -> Array:
        mask, names = declared_categories(X).copy(), column_names(X)
        given = self.categorical_features
        for column in [] if given is None else given:
            mask[column_position(column, names, "categorical_features")] = True
        return mask

    def _check_cells(self, X: Rows) -> None:
        columns = self._columns
        if columns.is_category.all() and not (len(columns.common) or columns.groups):
            raise ValueError(_NO_TEXT)
        if callable(self.sampler) and (names := columns.ruled_by_outliers()):
            warnings.warn(
                f"Gross outliers set the training mean of {names}. The model sees only "
                "your sampler's rows, so these columns' attributions extend a local "
                'line to that mean. Use sampler="density", or clean the rows first.',
                stacklevel=2,
            )
        # Every query's samples would hold them.
        for name, row in columns.infinite_rows.items():
            try:
                self._outputs(take(X, np.array([row])), np.zeros((1, 1), np.intp))
            except ValueError as error:
                raise ValueError(
                    f"Column {name!r} contains infinity, which the model refuses. "
                    "Leave those rows out of fit."
                ) from error

    def _call_model(self, table: Rows, sources: Array, targets: Array) -> Array:
        def call(sources: Array, targets: Array) -> Array:
            rows = self._planner.rows(table, sources.T)
            return self._outputs(rows, targets[:, None])[:, 0]

        def call_on_all() -> Array:
            blocks = map_blocks(call, sources.T, targets, size=self._rows_per_call)
            return np.concatenate(list(blocks))

        key = table, sources, self._columns.owners, targets, self.output
        return self._cached(call_on_all, *key)

    @property
    def _rows_per_call(self) -> int:
        return self.batch_size or self._model.rows_per_call(8 * self.n_features_in_)

    @property
    def _queries_per_call(self) -> int:
        return max(1, self._rows_per_call // self._n_samples)

    def _plans(self, queries: Rows, size: int) -> Iterator[Plan]:
        return self._planner.plans(
            queries, size, self.kernel_width, self._check_queries
        )

    def _explain_block(
        self, queries: Rows, targets: Array, *, at: Cells | None
    ) -> list[dict[str, Array]]:
        """Describe each query's surrogate, with its outputs for the rows `at`."""
        found: list[dict[str, Array]] = []
        for plan in self._plans(queries, self._queries_per_call):
            own = targets[len(found) :][: len(plan.sizes)].repeat(plan.sizes)
            outputs = self._call_model(plan.table, plan.sources, own)
            found += fit_surrogates(self._columns, plan, outputs, self.max_features, at)
        return found

    def _explain(self, X: Rows, y: Rows, at: Cells | None = None) -> dict[str, Any]:
        targets = predicted = self._targets(X, None, self._rows_per_call)
        if y is not None:
            targets = self._targets(X, self._one_column(y), self._rows_per_call)
        check_recoding(self._model, X, self._planner.reference, targets)
        # The rows of a user's sampler are too many to hold for several calls.
        size = self._queries_per_call
        n_calls = 1 if callable(self.sampler) else -(-_QUERIES_AT_ONCE // size)
        with spare_memory() if n_rows(X) >= _MANY_QUERIES else nullcontext():
            blocks: Iterator[list[dict[str, Array]]] = map_blocks(
                partial(self._explain_block, at=at),
                X,
                targets,
                size=size * n_calls,
                n_jobs=self.n_jobs,
                prefer=self._preferred_workers(n_rows(X) > 4),
                progress="explain" if self.verbose else None,
            )
            found = [one for block in blocks for one in block]
        fields = {name: np.array([one[name] for one in found]) for name in found[0]}
        outputs = fields.pop("unclipped")
        by_units = {"probability": outputs, "log-odds": expit(outputs)}
        return (
            fields
            | self._described(X, targets)
            | {
                "predictions": self._model.decode(predicted),
                "probabilities": by_units.get(self._units),
            }
        )

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns of `transform`.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the columns of `X`, if it had none in `fit`.

        Returns
        -------
        ndarray of str
            The columns' names, with each group's in the place of its first column.
        """
        names = super().get_feature_names_out(input_features)
        columns = self._columns
        firsts = np.unique(columns.owners, return_index=True)[1]
        own = column_names(self.X_train_)
        return np.array(
            [
                names[j] if name == own[j] else str(name)
                for name, j in zip(columns.names, firsts, strict=True)
            ],
            dtype=object,
        )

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
        X, model = self._check_queries(X), self._model
        is_binary = model.is_classifier and len(model.classes) == 2
        return TabularExplanation(
            feature_names=list(self._columns.names),
            feature_of_column=self._columns.owners if self._columns.groups else None,
            _two_classes=model.classes
            if is_binary and model.gives_probabilities
            else None,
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
            A group of columns is one feature.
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
            self._model,
            why.queries,
            why.attribution,
            targets,
            self.X_train_,
            why.feature_of_column,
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
        (plan,) = self._plans(X := self._check_queries(X), n_rows(X))
        return self._planner.rows(plan.table, plan.sources)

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
