"""What both selectors share: the space they work in, and using the chosen rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassNamePrefixFeaturesOutMixin, is_classifier
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted

from .._base import BaseExplainer
from .._kernels import KERNELS, Cloud, Coordinates, make_kernel
from .._models.compose.pipeline import split_pipeline
from .._models.features import layer_features
from .._models.gradients.table import is_mixed, mixed_features
from .._models.importance import RankedColumns
from .._models.targets import for_each_row
from .._models.transformer import is_transformer, transformer_features
from .._models.units import SCALE_OPTIONS, feature_units
from .._results import ExampleExplanation
from .._results.display import materialise
from .._results.drawing import View
from .._results.summary import Picks
from .._utils.blocks import join_blocks, rows_that_fit
from .._utils.rows import as_rows, n_rows, not_empty, stack, take
from .._utils.sklearn_private import HasMethods, Interval, StrOptions
from .._utils.typing import Array, Matrix, Rows
from .labels import check_labels, is_quantity

T = TypeVar("T")

# Rows of fewer columns take little memory, even all at once as floats.
_NARROW_COLUMNS = 64


class BaseSelector(ClassNamePrefixFeaturesOutMixin, BaseExplainer):
    """An estimator that picks training rows, and compares new rows with them."""

    _parameter_constraints = BaseExplainer._parameter_constraints | {
        "estimator": [HasMethods("fit"), None],
        "layer": [str],
        "kernel": [StrOptions(KERNELS)],
        "gamma": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "scale": SCALE_OPTIONS,
        "n_neighbors": [Interval(Integral, 1, None, closed="left")],
        "top_k": [Interval(Integral, 1, None, closed="left")],
    }
    _added_in_format = {2: {"scale": False, "scale_": None, "encoder_": None}}
    layer: str
    scale: bool | str
    scale_: Array | None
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

    def _begin(self, X: Rows, y: Rows) -> tuple[Cloud, Array]:
        """Set up the model and the space.

        Return the points of `_space_rows`, and every row's class position, or zeros.
        """
        X = as_rows(X)
        labels = None if y is None else check_labels(y, self.output_index)
        self._fit_model(X, y)
        self._keep_rows(X)
        if self.estimator_ is None:
            self.encoder_ = "table" if is_mixed(X) else None
        else:
            final = split_pipeline(self.estimator_, self.output_index)[1]
            self.encoder_ = "transformer" if is_transformer(final) else None
        inputs, rows = self._open_model(), self._space_rows()
        features = self._features_at(rows)
        self.scale_ = self._choose_units(features, inputs, rows)
        cloud = self._fit_space(features)

        self.classes_, self.y_train_ = None, None
        groups = np.zeros(n_rows(X), dtype=np.intp)
        if labels is not None:
            check_consistent_length(groups, labels)
            is_declared = str(getattr(y, "dtype", "")) == "category" or (
                self.estimator_ is not None and is_classifier(self._model.estimator)
            )
            # In a Pipeline that ends in a regressor, y is no set of classes.
            if is_declared or not is_quantity(labels, rows, cloud.X):
                self.classes_, groups = np.unique(labels, return_inverse=True)
                self.y_train_ = self.classes_[groups]
        return cloud, groups

    def _open_model(self) -> Rows:
        """Set the map to features. Return the training rows as a model gets them."""
        self._features = self._model_key = None
        if self.estimator_ is None:
            if self.encoder_:
                self._features = mixed_features(self.X_train_)
            return self.X_train_
        inputs = self._adapt(self.X_train_)
        features = transformer_features if self.encoder_ else layer_features
        self._features = features(self._model, inputs, self.layer)
        return inputs

    def _space_rows(self) -> Array:
        """Return the training rows that set the coordinates and the kernel."""
        return np.arange(n_rows(self.X_train_))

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
        self._fit_space(self._features_at(self._space_rows()))
        self._keep(self._points_at(self._indices), groups)
        self._is_fitted = True

    def _raw_features(self, X: Rows) -> Matrix:
        if (features := self._features) is not None:
            if self.estimator_ is None:
                return features(X)
            return self._cached(lambda: features(self._model.prepare(X)), "features", X)
        X = check_array(
            X,
            accept_sparse="csr",
            dtype=(np.float64, np.float32),
            allow_nd=True,
            input_name="X",
        )
        return X if X.ndim == 2 else X.reshape(len(X), -1)

    def _features_at(self, rows: Array) -> Matrix:
        X = self.X_train_
        is_whole = np.array_equal(rows, np.arange(n_rows(X)))
        return self._raw_features(X if is_whole else take(X, rows))

    def _points_at(self, rows: Array) -> Cloud:
        return self._cloud(self._features_at(rows))

    def _choose_units(
        self, features: Matrix, inputs: Rows, rows: Array
    ) -> Array | None:
        model = None if self.estimator_ is None else self._model
        if len(rows) < n_rows(inputs):
            if self._features is None and features.shape[1] < _NARROW_COLUMNS:
                # Principal components are orthogonal over all rows, not over a sample.
                features = self._raw_features(inputs)
            else:
                inputs = take(inputs, rows)
        return feature_units(
            features, inputs, model, self.layer, self.scale, self.gamma
        )

    def _fit_space(self, features: Matrix) -> Cloud:
        """Choose the coordinates and the kernel from these rows, and return them."""
        self._space = Coordinates(features, self.kernel, self.scale_)
        cloud = self._cloud(features)
        self._kernel = make_kernel(self.kernel, self.gamma, cloud.X)
        self.gamma_ = self._kernel.gamma
        return cloud

    def _cloud(self, features: Matrix) -> Cloud:
        X, marks = self._space(features)
        return Cloud.of(stack([X, marks], axis=1) if marks.size else X)

    def _check_enough(self, n_wanted: int, n_distinct: int) -> None:
        if n_wanted > n_distinct:
            raise ValueError(
                f"{type(self).__name__} cannot pick {n_wanted} rows from "
                f"n_samples={n_rows(self.X_train_)}, of which {n_distinct} are "
                "distinct."
            )

    def _keep(self, points: Cloud, groups: Array) -> None:
        """Store the chosen rows."""
        self._points, self._groups = points, groups[self._indices]
        self._n_features_out = points.size

    def _map_queries(
        self, function: Callable[[Cloud, Array | bool], T], X: Rows, y: Rows, title: str
    ) -> Iterator[T]:
        """Run ``function(queries, allowed)``, where `y` rules out other classes."""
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
        y = check_labels(for_each_row(y, X), self.output_index)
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
        y : label or array-like of shape (n_rows,), optional
            A class for all rows or for each. Chosen rows of other classes then get 0.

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
        check_is_fitted(self)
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
        return float(
            accuracy_score(check_labels(y, self.output_index), self.predict(X))
        )

    def explain(self, X: Rows, y: Rows = None) -> ExampleExplanation:
        """Find each query's `top_k` nearest chosen rows.

        Parameters
        ----------
        X : array-like
            The queries, in the form of the rows given to `fit`.
        y : label or array-like of shape (n_queries,), optional
            A class for all queries or for each, to which its rows are limited.

        Returns
        -------
        ExampleExplanation
            Its `indices` are positions in the data given to `fit`, and its `labels`
            are `y`, or else what `predict` gives.
        """
        check_is_fitted(self)
        X = as_rows(X)
        y = None if y is None else check_labels(for_each_row(y, X), self.output_index)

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
            labels = self.classes_[self._groups[labels]] if y is None else y
        return ExampleExplanation._from_training(
            self.X_train_,
            row_labels,
            indices=self._indices[order],
            scores=scores,
            labels=labels,
            queries=X,
            units=f"{self._kernel.name} kernel",
            _ranking=self._ranked_columns(),
            _verb="matched to",
        )

    def _ranked_columns(self) -> RankedColumns:
        if self.estimator_ is not None and self.encoder_ is None:
            return super()._ranked_columns()
        # A copy, since the columns may be ranked after another fit.
        return RankedColumns(copy(self)._memberships, self.X_train_)

    def _memberships(self, X: Rows) -> Array:
        """Return a soft `predict`: each row's share in each class, or in each pick."""
        points = self._cloud(self._raw_features(X))
        shares = softmax(-self.gamma_ * points.distances(self._points), axis=1)
        if self.classes_ is None:
            return shares
        return shares @ (self._groups[:, None] == np.unique(self._groups))

    @abstractmethod
    def _roles(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the picks by role, from `_indices`, and numbers for each by name."""

    def _picks(self) -> Picks:
        check_is_fitted(self)
        roles, measures = self._roles()
        rows = np.concatenate(list(roles.values()))
        return Picks(
            materialise(take(self.X_train_, rows)),
            rows,
            None if self.y_train_ is None else self.y_train_[rows],
            np.repeat(list(roles), [len(each) for each in roles.values()]),
            np.bincount(self._nearest(self.X_train_)[0], minlength=len(rows)),
            measures,
        )

    def to_frame(self) -> Any:
        """Return a pandas table with one line for each pick.

        Its columns are the ``role`` (``"prototype"``, ``"criticism"`` or
        ``"selected"``), the ``rank`` within it, ``row`` (a pandas index label, or else
        a position) and any ``row_label``. ``n_rows`` counts the training rows that the
        pick stands for, being their nearest, and ``share`` is their fraction. A
        criticism stands for none. Then come a prototype's ``weight`` or a selected
        row's ``score``, and the row's own columns or text.
        """
        return self._picks().to_frame()

    def plot(
        self,
        *,
        columns: Sequence[str] | None = None,
        image_shape: tuple[int, ...] | None = None,
        channel_axis: int | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the picks, with the number of training rows that each stands for.

        Parameters
        ----------
        columns, image_shape, channel_axis, ax : optional
            As in `ExampleExplanation.plot`. Without a model, the columns that matter
            are those that decide which pick, or class, is nearest.

        Returns
        -------
        matplotlib.axes.Axes
        """
        picks = self._picks()
        view = View(columns, image_shape, channel_axis, self._ranked_columns())
        return picks.plot(view, ax)
