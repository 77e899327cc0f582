"""The explainers that score every training row for every query."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Self, TypeVar

import numpy as np
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
)
from sklearn.utils.validation import check_is_fitted

from .._models import Model
from .._models.wrappers import (
    is_fitted,
    weight_params,
)
from .._results import ExampleExplanation
from .._utils.blocks import join_blocks, rows_that_fit
from .._utils.rows import as_rows, is_dataset, n_rows, not_empty, spaced, take
from .._utils.sklearn_private import (
    Interval,
    check_sample_weight,
    fit_context,
)
from .._utils.topk import TopK
from .._utils.typing import Array, Rows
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
    #: Whether `_fit` found proof that the model was trained on its rows.
    _rows_are_verified = False
    top_k: int
    units_: str

    @abstractmethod
    def _fit(self, inputs: Rows, targets: Array) -> None:
        """Prepare to score the training rows, given as `_model` takes them."""

    @abstractmethod
    def _score_tiles(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterable[Array]]:
        """Return the targets explained, and their scores for runs of training rows."""

    @property
    def _query_bytes(self) -> float:
        """The memory that `_score_tiles` needs for each query."""
        return 0

    @abstractmethod
    def mislabel_scores(self) -> Array:
        """Return one score for each training row. Higher is more suspect."""

    @fit_context(prefer_skip_nested_validation=False)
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
        return self._fit_rows(X, y, None)

    def _fit_rows(self, X: Rows, y: Rows, sample_weight: Rows) -> Self:
        X = as_rows(X)
        if y is None and not is_dataset(X):
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is "
                "None."
            )
        self._fit_model(X, y, **weight_params(self.estimator, sample_weight))
        self._keep_rows(X)
        inputs = self._adapt(X)
        self._check_model(self._model)
        targets = self._encode(self._model.labels_in(inputs) if y is None else y, X)
        self.y_train_ = self._model.decode(targets)
        self._sample_weight = None
        if sample_weight is not None:
            self._sample_weight = check_sample_weight(
                sample_weight,
                targets,
                dtype=np.float64,
                copy=True,
                ensure_non_negative=True,
            )
        self._take_in()
        self._build(inputs, targets)
        may_differ = not self._rows_are_verified and is_fitted(self.estimator)
        if may_differ and self._is_at_chance(inputs, targets):
            self._doubts.append(
                f"The fitted {self._model.name} does no better than chance on the rows "
                "given to fit. Are they prepared as its training rows were? A fitted "
                "model belongs inside the explainer together with its preprocessing."
            )
        if any(self._doubts):
            warnings.warn(" ".join(filter(None, self._doubts)), stacklevel=4)
        self._is_fitted = True
        return self

    def _take_in(self) -> None:
        """Copy whatever else the parameters point to, as it may change or vanish."""

    def _build(self, inputs: Rows, targets: Array) -> None:
        self._n_features_out = len(targets)
        # Reasons to distrust the result, gathered so that the user is warned once.
        self._doubts: list[str] = []
        self._fit(inputs, targets)

    def _rebuild(self) -> None:
        inputs = self._adapt(self.X_train_)
        self._build(inputs, self._model.encode(self.y_train_))

    def _is_at_chance(self, inputs: Rows, targets: Array) -> bool:
        rows = np.argsort(targets, kind="stable")[spaced(len(targets), _CHANCE_ROWS)]
        sample = take(inputs, rows), targets[rows]
        return self._cached(lambda: self._model.is_at_chance(*sample), "chance", sample)

    def _check_model(self, model: Model) -> None:
        """Refuse a model that this method cannot explain."""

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
        targets = None if y is None else self._encode(y, X)
        return self._model.prepare(not_empty(X)), targets

    def _map_rows(
        self,
        function: Callable[[Rows, Array | None], T],
        inputs: Rows,
        targets: Array | None,
        title: str,
    ) -> Iterator[T]:
        """Run ``function(inputs, targets)`` on blocks of rows."""
        size = min(512, rows_that_fit(self._query_bytes))
        return self._map(function, inputs, targets, size=size, title=title)

    def transform(self, X: Rows, y: Rows = None) -> Array:
        """Score every training row for every query. Positive means support.

        Parameters
        ----------
        X : array-like
            The queries, in the form of the training rows.
        y : array-like of shape (n_queries,), optional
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
        return join_blocks(
            self._score_tiles(inputs, targets)[1], self._n_features_out, axis=1
        )

    def explain(self, X: Rows, y: Rows = None) -> ExampleExplanation:
        """Find the `top_k` training rows behind each prediction.

        Unlike `transform`, this never holds a score for every pair.

        Parameters
        ----------
        X : array-like
            The queries, in the form of the training rows.
        y : array-like of shape (n_queries,), optional
            The class to explain for each query. By default, the predicted one.

        Returns
        -------
        ExampleExplanation
        """
        fields = self._rank(*self._prepare(X, y))
        fields["labels"] = self._model.decode(fields["labels"])
        return ExampleExplanation._from_training(
            self.X_train_,
            self.y_train_,
            queries=as_rows(X),
            units=self.units_,
            **fields,
        )

    def _rank(self, inputs: Rows, targets: Array | None) -> dict[str, Array]:
        blocks = list(self._map_rows(self._rank_block, inputs, targets, "explain"))
        return {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]}

    def _rank_block(self, inputs: Rows, targets: Array | None) -> dict[str, Array]:
        targets, tiles = self._score_tiles(inputs, targets)
        k = min(self.top_k, self._n_features_out)
        highest, lowest = TopK(len(targets), k), TopK(len(targets), k)
        for tile in tiles:
            highest.update(tile)
            if self._has_opposing:
                lowest.update(-tile)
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
