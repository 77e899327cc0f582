"""What both selectors share: the space they work in, and using the chosen rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from .._base import BaseExplainer
from .._kernels import KERNELS, Cloud, Coordinates, make_kernel
from .._models.features import layer_features
from .._results import ExampleExplanation
from .._utils.blocks import join_blocks, rows_that_fit
from .._utils.rows import as_rows, n_rows, not_empty, stack, take
from .._utils.sklearn_private import HasMethods, Interval, StrOptions
from .._utils.typing import Array, Matrix, Rows

T = TypeVar("T")


class BaseSelector(ClassNamePrefixFeaturesOutMixin, BaseExplainer):
    """An estimator that picks training rows, and compares new rows with them."""

    _parameter_constraints = BaseExplainer._parameter_constraints | {
        "estimator": [HasMethods("fit"), None],
        "layer": [str],
        "kernel": [StrOptions(KERNELS)],
        "gamma": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "n_neighbors": [Interval(Integral, 1, None, closed="left")],
        "top_k": [Interval(Integral, 1, None, closed="left")],
    }
    layer: str
    kernel: str
    gamma: float | str
    top_k: int
    y_train_: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        tags.input_tags.sparse |= self.estimator is None
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _begin(self, X: Rows, y: Rows) -> tuple[Rows, Array]:
        """Set up any model. Return the rows, and their classes' positions or zeros."""
        X = as_rows(X)
        self._fit_model(X, y)
        self._keep_rows(X)
        self.classes_, self.y_train_ = None, None
        self._open_model()
        groups = np.zeros(n_rows(X), dtype=np.intp)
        if y is not None:
            y = column_or_1d(
                check_array(as_rows(y), ensure_2d=False, dtype=None, input_name="y")
            )
            check_consistent_length(groups, y)
            classes, codes = np.unique(y, return_inverse=True)
            # In a Pipeline that ends in a regressor, y is no set of classes.
            is_quantity = y.dtype.kind in "fiu" and (
                (classes % 1).any() or len(classes) > max(20, len(y) / 5)
            )
            if not is_quantity:
                self.classes_, self.y_train_, groups = classes, classes[codes], codes
        return X, groups

    def _open_model(self) -> None:
        self._features = self._model_key = None
        if self.estimator_ is not None:
            inputs = self._adapt(self.X_train_)
            self._features = layer_features(self._model, inputs, self.layer)

    @abstractmethod
    def _space_rows(self, groups: Array) -> Rows:
        """Return the training rows that set the coordinates and the kernel."""

    @property
    @abstractmethod
    def _indices(self) -> Array:
        """The chosen rows that queries are compared with."""

    def _rebuild(self) -> None:
        self._open_model()
        groups = np.zeros(n_rows(self.X_train_), dtype=np.intp)
        if self.classes_ is not None:
            groups[:] = np.searchsorted(self.classes_, self.y_train_)
        self.gamma = self.gamma_
        self._fit_space(self._space_rows(groups))
        chosen = self._raw_features(take(self.X_train_, self._indices))
        self._keep(self._cloud(chosen), groups)

    def _raw_features(self, X: Rows) -> Matrix:
        if (features := self._features) is not None:
            return self._cached(lambda: features(self._model.prepare(X)), "features", X)
        X = check_array(
            X,
            accept_sparse="csr",
            dtype=(np.float64, np.float32),
            allow_nd=True,
            input_name="X",
        )
        return X if X.ndim == 2 else X.reshape(len(X), -1)

    def _fit_space(self, X: Rows) -> Cloud:
        """Choose the coordinates and the kernel from these rows, and return them."""
        features = self._raw_features(X)
        self._space = Coordinates(features, self.kernel)
        cloud = self._cloud(features)
        self._kernel = make_kernel(self.kernel, self.gamma, cloud.X)
        self.gamma_ = self._kernel.gamma
        return cloud

    def _cloud(self, features: Matrix) -> Cloud:
        X, marks = self._space(features)
        return Cloud.of(stack([X, marks], axis=1) if marks.size else X)

    def _distinct(self, cloud: Cloud, n_wanted: int) -> tuple[Array, Array]:
        """Return the first of each set of equal rows, and each row's set."""
        X = cloud.X
        if self._space.is_sparse:
            X = X.sorted_indices()
            X.eliminate_zeros()
            keys = [
                X.indices[a:b].tobytes() + X.data[a:b].tobytes()
                for a, b in pairwise(X.indptr)
            ]
        else:
            keys = [row.tobytes() for row in X + 0.0]  # which turns -0 into 0
        seen: dict[bytes, int] = {}
        firsts, sets = np.unique(
            [seen.setdefault(key, i) for i, key in enumerate(keys)], return_inverse=True
        )
        if n_wanted > len(firsts):
            raise ValueError(
                f"{type(self).__name__} cannot pick {n_wanted} rows from "
                f"n_samples={cloud.size}, of which {len(firsts)} are distinct."
            )
        return firsts, sets

    def _keep(self, points: Cloud, groups: Array) -> None:
        """Store the chosen rows, which ends the fit."""
        self._points, self._groups = points, groups[self._indices]
        self._n_features_out = points.size
        self._is_fitted = True

    def _map_queries(
        self, function: Callable[[Cloud, Array | bool], T], X: Rows, y: Rows, title: str
    ) -> Iterator[T]:
        """Run ``function(queries, allowed)``, where `y` rules out other classes."""
        check_is_fitted(self)
        self._check_columns(X, reset=False)

        def on_block(rows: Rows, groups: Array | None) -> T:
            allowed = True if groups is None else groups[:, None] == self._groups
            return function(self._cloud(self._raw_features(rows)), allowed)

        size = min(
            2048,
            rows_that_fit(
                32 * sum(self._points.X.shape)
                if not self._space.is_sparse
                else 32 * self._points.size
            ),
        )
        groups = self._query_groups(not_empty(X), y)
        return self._map(on_block, X, groups, size=size, title=title)

    def _nearest(self, X: Rows) -> tuple[Array, Array]:
        """Return the position of each row's nearest chosen row, and its distance."""

        def on_block(queries: Cloud, _: Array | bool) -> tuple[Array, Array]:
            distances = queries.distances(self._points)
            return distances.argmin(axis=1), np.sqrt(distances.min(axis=1))

        nearest, distances = zip(
            *self._map_queries(on_block, as_rows(X), None, "predict"), strict=True
        )
        return stack(nearest), stack(distances)

    def _query_groups(self, X: Rows, y: Rows) -> Array | None:
        if y is None or self.classes_ is None:
            return None
        y = column_or_1d(y)
        check_consistent_length(np.empty(n_rows(X)), y)
        if unknown := set(y.tolist()) - set(self.classes_.tolist()):
            raise ValueError(
                f"y holds the unknown label {unknown.pop()!r}. The classes are "
                f"{self.classes_.tolist()}."
            )
        return np.asarray(np.searchsorted(self.classes_, y))

    def transform(self, X: Rows, y: Rows = None) -> Array:
        """Return the kernel between each row and each chosen row.

        Parameters
        ----------
        X : array-like
            Rows in the form of those given to `fit`.
        y : array-like of shape (n_rows,), optional
            A class for each row. Chosen rows of other classes then get 0.

        Returns
        -------
        ndarray of shape (n_rows, n_chosen)
        """
        self._check_size(X := as_rows(X))
        blocks = self._map_queries(
            lambda queries, allowed: self._kernel(queries, self._points) * allowed,
            X,
            y,
            "transform",
        )
        return join_blocks(blocks, n_rows(X), axis=0)

    def predict(self, X: Rows) -> Array:
        """Return the label of each row's nearest chosen row.

        Parameters
        ----------
        X : array-like
            Rows in the form of those given to `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)
            If `fit` had no labels, the nearest row's position among those chosen.
        """
        nearest, _ = self._nearest(X)
        return (
            nearest if self.classes_ is None else self.classes_[self._groups[nearest]]
        )

    def score(self, X: Rows, y: Rows = None) -> float:
        """Measure how well the chosen rows stand in for others.

        Neither measure involves the kernel, so both can be used to tune it.

        Parameters
        ----------
        X : array-like
            Rows, best held out from `fit`.
        y : array-like of shape (n_rows,), optional
            Their labels.

        Returns
        -------
        float
            With labels here and in `fit`, the accuracy of `predict`. Otherwise minus
            the mean distance to the nearest chosen row.
        """
        check_is_fitted(self)
        if y is None or self.classes_ is None:
            return -float(self._nearest(X)[1].mean())
        return float(accuracy_score(y, self.predict(X)))

    def explain(self, X: Rows, y: Rows = None) -> ExampleExplanation:
        """Find each query's `top_k` nearest chosen rows.

        Parameters
        ----------
        X : array-like
            The queries, in the form of the rows given to `fit`.
        y : array-like of shape (n_queries,), optional
            A class for each query, to which its rows are limited.

        Returns
        -------
        ExampleExplanation
            Its `indices` are positions in the data given to `fit`, and its `labels`
            are `y`, or else what `predict` gives.
        """
        X = as_rows(X)

        def on_block(
            queries: Cloud, allowed: Array | bool
        ) -> tuple[Array, Array, Array]:
            distances = queries.distances(self._points)
            scores = self._kernel(queries, self._points) * allowed
            # Far from every row a radial kernel is 0, but distance still orders them.
            order = np.lexsort((distances, -scores))[:, : self.top_k]
            return (
                order,
                np.take_along_axis(scores, order, axis=1),
                distances.argmin(axis=1),
            )

        order, scores, labels = map(
            stack, zip(*self._map_queries(on_block, X, y, "explain"), strict=True)
        )
        if self.classes_ is None:
            row_labels = np.full(n_rows(self.X_train_), -1)
            row_labels[self._indices] = np.arange(len(self._indices))
        else:
            row_labels = self.y_train_
            labels = (
                self.classes_[self._groups[labels]] if y is None else column_or_1d(y)
            )
        return ExampleExplanation._from_training(
            self.X_train_,
            row_labels,
            indices=self._indices[order],
            scores=scores,
            labels=labels,
            queries=X,
            units=f"{self._kernel.name} kernel",
        )
