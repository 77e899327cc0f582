"""The explainers that score every training row for every query."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
)
from sklearn.utils.validation import check_is_fitted

from .._labels import LabelSearch
from .._models.compose.recording import fit_on_record
from .._models.compose.weights import weight_params
from .._models.copying import is_fitted
from .._models.targets import for_each_row
from .._results import ExampleExplanation, LabelIssues
from .._utils.blocks import Buffers, join_blocks
from .._utils.rows import as_rows, is_dataset, n_rows, not_empty, spaced, take
from .._utils.sklearn_private import (
    Interval,
    StrOptions,
    check_sample_weight,
    validate_params,
)
from .._utils.topk import TopK, check_finite
from .._utils.typing import Array, Estimator, Rows
from .explainer import BaseExplainer

T = TypeVar("T")

_CHANCE_ROWS = 256


class ExampleExplainer(ClassNamePrefixFeaturesOutMixin, BaseExplainer):
    """An explainer that gives every training row a score for every query."""

    _parameter_constraints = BaseExplainer._parameter_constraints | {
        "top_k": [Interval(Integral, 1, None, closed="left")]
    }
    #: Whether a negative score means that the row opposes the prediction.
    _has_opposing = True
    top_k: int
    units_: str

    @abstractmethod
    def _score_tiles(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterable[Array]]:
        """Return the targets explained, and their scores for runs of training rows.

        Each tile may overwrite the one before.
        """

    @property
    @abstractmethod
    def _block_size(self) -> int:
        """The number of queries to give `_score_tiles` at once."""

    @abstractmethod
    def mislabel_scores(self) -> Array:
        """Return one score for each training row. Higher is more suspect."""

    @abstractmethod
    def fit(self, X: Rows, y: Rows = None) -> Self:
        """Take in the training rows, and train the estimator if it is not fitted.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame, list of texts, dict or Dataset
            The training rows, in a form that the estimator accepts.
        y : array-like of shape (n_rows,)
            Their labels. A Dataset may supply its own.

        Returns
        -------
        self
        """

    def _read_training(self, X: Rows, y: Rows, sample_weight: Rows = None) -> Rows:
        """Keep the model, rows, labels and weights. Return the model's inputs."""
        X = as_rows(X)
        if y is None and not is_dataset(X):
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is "
                "None."
            )
        with weight_params(self.estimator, sample_weight) as params:
            self._fit_model(X, y, **params)
        self._keep_rows(X)
        inputs = self._adapt(X)
        self._check_model()
        y = self._model.labels_in(inputs) if y is None else y
        self.y_train_ = self._model.targets.training_labels(y)
        self._n_features_out = len(self._encode(self.y_train_, X))
        self.sample_weight_ = None
        if sample_weight is not None:
            self.sample_weight_ = check_sample_weight(
                sample_weight,
                self.y_train_,
                dtype=np.float64,
                copy=True,
                ensure_non_negative=True,
            )
        return inputs

    @property
    def _training_weights(self) -> Array:
        weights = self.sample_weight_
        return np.ones(len(self.y_train_)) if weights is None else weights

    def _train(
        self, estimator: Estimator, X: Rows, y: Rows, **params: Any
    ) -> Estimator:
        return fit_on_record(estimator, self._seed, X, y, **params)

    def _end_fit(self, inputs: Rows, doubt: str = "", is_checked: bool = False) -> Self:
        """Warn, once, of any reason to distrust the scores.

        `is_checked` says that other rows than the training set would raise a `doubt`.
        """
        may_differ = (doubt or not is_checked) and is_fitted(self.estimator)
        if may_differ and self._is_at_chance(inputs, self._model.encode(self.y_train_)):
            doubt += (
                f" The fitted {self._model.name} does no better than chance on the "
                "rows given to fit. Are they prepared as its training rows were? A "
                "fitted model belongs inside the explainer with its preprocessing."
            )
        if doubt:
            warnings.warn(doubt.strip(), stacklevel=4)
        self._is_fitted = True
        return self

    def _reopen(self) -> Rows:
        """Adapt a loaded model, and return its inputs."""
        self._n_features_out = len(self.y_train_)
        return self._adapt(self.X_train_)

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        if version == 1 and "_sample_weight" in state:
            state["sample_weight_"] = state.pop("_sample_weight")
        return super()._migrate(state, version)

    def _is_at_chance(self, inputs: Rows, targets: Array) -> bool:
        rows = np.argsort(targets, kind="stable")[spaced(len(targets), _CHANCE_ROWS)]
        sample = take(inputs, rows), targets[rows]
        return self._cached(lambda: self._model.is_at_chance(*sample), "chance", sample)

    def _encode(self, y: Rows, X: Rows) -> Array:
        targets = self._model.encode(y)
        if len(targets) != n_rows(X):
            raise ValueError(
                f"X has {n_rows(X)} rows, but y has {len(targets)} labels."
            )
        return targets

    def _prepare(self, X: Rows, y: Rows) -> tuple[Rows, Array | None]:
        """Check queries, and return their inputs and any targets."""
        check_is_fitted(self)
        X = as_rows(X)
        self._check_columns(X, reset=False)
        targets = None if y is None else self._encode(for_each_row(y, X), X)
        return self._model.prepare(not_empty(X)), targets

    def _map_rows(
        self,
        function: Callable[[Rows, Array | None], T],
        inputs: Rows,
        targets: Array | None,
        title: str,
    ) -> Iterator[T]:
        """Run ``function(inputs, targets)`` on blocks of rows."""
        return self._map(function, inputs, targets, size=self._block_size, title=title)

    def transform(self, X: Rows, y: Rows = None) -> Array:
        """Score every training row for every query. Positive means support.

        Parameters
        ----------
        X : array-like
            The queries, in the form of the training rows.
        y : label or array-like of shape (n_queries,), optional
            The class to explain for each query. By default, the predicted one.

        Returns
        -------
        ndarray of shape (n_queries, n_training_rows)
        """
        self._check_size(X := as_rows(X))
        inputs, targets = self._prepare(X, y)
        blocks = self._map_rows(self._all_scores, inputs, targets, "transform")
        return join_blocks(blocks, n_rows(inputs), axis=0)

    def _all_scores(self, inputs: Rows, targets: Array | None) -> Array:
        tiles = map(check_finite, self._score_tiles(inputs, targets)[1])
        return join_blocks(tiles, self._n_features_out, axis=1)

    def explain(self, X: Rows, y: Rows = None) -> ExampleExplanation:
        """Find the `top_k` training rows behind each prediction.

        Unlike `transform`, this never holds a score for every pair.

        Parameters
        ----------
        X : array-like
            The queries, in the form of the training rows.
        y : label or array-like of shape (n_queries,), optional
            The class to explain for each query. By default, the predicted one.

        Returns
        -------
        ExampleExplanation
        """
        inputs, given = self._prepare(X, y)
        model, fields = self._model, self._rank(inputs, given)
        targets = fields.pop("labels")
        return ExampleExplanation._from_training(
            self.X_train_,
            model.targets.column(self.y_train_),
            labels=model.decode(targets),
            predictions=model.decode(targets if y is None else model.predict(inputs)),
            probabilities=model.own_probabilities(inputs, targets),
            queries=as_rows(X),
            units=self.units_,
            _ranking=self._ranked_columns(),
            _verb="explained" if model.is_classifier else "observed",
            **fields,
        )

    def _rank(self, inputs: Rows, targets: Array | None) -> dict[str, Array]:
        blocks = self._map_rows(self._rank_block, inputs, targets, "explain")
        return self._joined(list(blocks))

    @staticmethod
    def _joined(blocks: list[dict[str, Array]]) -> dict[str, Array]:
        return {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]}

    def _rank_block(self, inputs: Rows, targets: Array | None) -> dict[str, Array]:
        targets, tiles = self._score_tiles(inputs, targets)
        k = min(self.top_k, self._n_features_out)
        buffers = Buffers()
        highest, lowest = (TopK(len(targets), k, buffers) for _ in range(2))
        for tile in tiles:
            highest.update(tile)
            if self._has_opposing:
                lowest.update(np.negative(tile, out=tile))
        fields = {
            "labels": targets,
            "indices": highest.indices,
            "scores": highest.scores,
        }
        if self._has_opposing:
            fields |= {
                "opposing_indices": lowest.indices,
                "opposing_scores": -lowest.scores,
            }
        return fields

    @validate_params(
        {
            "threshold": [Interval(Real, 0, 1, closed="left"), None],
            "cv": ["cv_object", StrOptions({"auto"})],
        },
        prefer_skip_nested_validation=False,
    )
    def label_issues(
        self, *, threshold: float | None = None, cv: Any = "auto"
    ) -> LabelIssues:
        """Find the training rows whose labels are probably wrong, and suggest others.

        Each label is compared with predictions that never saw it, under a fitted model
        of the noise that tells wrong labels from classes that overlap, or from a
        regressor's ordinary errors. On clean labels few rows or none are listed.

        Parameters
        ----------
        threshold : float, optional
            List the rows whose probability of being wrong is above this. By default it
            maximises the expected F1, and lies between 1/3 and 1/2.
        cv : "auto", int, splitter, iterable of splits or None, default="auto"
            Whether to train copies of the model's last step. ``"auto"`` trains none
            where `InfluenceExplainer` has the outputs without each row: for linear and
            kernel models, naive Bayes and random forests. Otherwise it uses three
            folds, if the model can be trained again. None never trains it.

        Returns
        -------
        LabelIssues
        """
        check_is_fitted(self)
        model, X, y = self._model, self.X_train_, self.y_train_
        search = LabelSearch(
            model, X, y, self._training_weights, self._seed, self.n_jobs, self.verbose
        )
        found, source = search.run(self._left_out_views, cv)
        indices = found.flagged(threshold)
        return LabelIssues._from_training(
            X,
            indices,
            labels=model.targets.column(y)[indices],
            suggested=model.decode(found.suggested[indices]),
            probabilities=found.probabilities,
            source=source,
            _ranking=self._ranked_columns(),
        )

    def _left_out_views(self) -> list[Array]:
        """Return any predictions for each row without itself that need no refit."""
        return []
