"""What the surrogate explainers share: the model as a box that is only called."""

from abc import abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._base import BaseExplainer
from .._models import adapt
from .._models.copying import is_fitted
from .._models.targets import for_each_row
from .._utils.blocks import runs
from .._utils.rows import as_rows, n_rows, not_empty, take
from .._utils.sklearn_private import HasMethods, Interval, StrOptions, fit_context
from .._utils.typing import Array, Rows

#: The constraint on a `class_names` parameter.
CLASS_NAMES = ["array-like", Mapping, None]


class SurrogateExplainer(BaseExplainer):
    """An explainer that fits a simple model to the outputs near each query."""

    _parameter_constraints = BaseExplainer._parameter_constraints | {
        "estimator": [HasMethods("fit"), callable],
        "kernel_width": [
            Interval(Real, 0, None, closed="right"),
            StrOptions({"auto"}),
        ],
        "n_samples": [
            Interval(Integral, 2, None, closed="left"),
            StrOptions({"auto"}),
        ],
        "output": [StrOptions({"probability", "log_odds"})],
    }
    output: str
    class_names: Any = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = not is_fitted(self.estimator)
        return tags

    @abstractmethod
    def _check_rows(self, X: Rows) -> None:
        """Refuse training rows of the wrong kind, before the model meets them."""

    @abstractmethod
    def _fit(self, X: Rows) -> None:
        """Learn how to sample."""

    @fit_context(prefer_skip_nested_validation=False)
    def fit(self, X: Rows, y: Rows = None) -> Self:
        """Take in the training rows, and train the estimator if it is not fitted.

        Parameters
        ----------
        X : array-like
            Rows in the form that the estimator takes.
        y : array-like of shape (n_rows,), optional
            Their labels, which only an unfitted estimator needs.

        Returns
        -------
        self
        """
        return self._fit_rows(X, y)

    def _fit_rows(self, X: Rows, y: Rows) -> Self:
        X = as_rows(X)
        self._check_rows(X)
        self._fit_model(X, y)
        self._keep_rows(self._rows_to_keep(not_empty(X)))
        self._rebuild()
        self._check_model()
        self._is_fitted = True
        return self

    def _rows_to_keep(self, X: Rows) -> Rows:
        return X

    def _first_rows(self) -> Rows:
        """Return a batch from which to learn what the model takes and gives."""
        return _copied(self.X_train_, slice(2))

    def _rebuild(self) -> None:
        self._adapt(self._first_rows())
        if self.class_names is not None:
            self._model.name_classes(self.class_names)
        self._fit(self.X_train_)

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        if version == 1 and state.get("_is_fitted"):
            # It explained the first of a net's outputs.
            model = adapt(state["estimator_"], _copied(state["X_train_"], slice(2)))[0]
            if model.n_outputs > 1:
                state["output_index"] = state["_fitted_params"]["output_index"] = 0
        return super()._migrate(state, version)

    def _check_queries(self, X: Rows) -> Rows:
        check_is_fitted(self)
        X = as_rows(X)
        self._check_columns(X, reset=False)
        return not_empty(X)

    def _targets(self, X: Rows, y: Rows, size: int) -> Array:
        """Return what to explain for each query, with the shape of `y`."""
        model = self._model
        if y is None or not model.is_classifier:
            blocks = runs(n_rows(X), size)
            return np.concatenate(
                [model.predict(model.prepare(_copied(X, rows))) for rows in blocks]
            )
        return model.encode_columns(for_each_row(y, X), n_rows(X))

    def _one_column(self, y: Rows) -> Rows:
        """Return `y`, which must name one class for each query."""
        check_is_fitted(self)
        if y is None or isinstance(y, str) or np.ndim(y := as_rows(y)) <= 1:
            return y
        if np.shape(y)[1:] not in {(1,), (self._model.targets.n_outputs,)}:
            raise ValueError(
                f"y must name one class for each row, but has shape {np.shape(y)}. "
                "Only LimeImageExplainer.explain takes several."
            )
        return self._model.targets.column(y)

    def _outputs(self, rows: Rows, targets: Array) -> Array:
        """Call the model. `targets` has shape (rows, k) or (1, k)."""
        inputs = self._model.prepare(rows)
        scale = self.output if self._model.gives_probabilities else "probability"
        return self._model.outputs(inputs, targets, scale)

    def _described(self, X: Rows, targets: Array) -> dict[str, Any]:
        """Return the fields of a result that say what was explained."""
        return {
            "labels": self._model.decode(targets),
            "class_names": None if self.class_names is None else self._model.classes,
            "units": self._units,
            "queries": X,
        }

    @property
    def _units(self) -> str:
        return self._model.units(self.output)


def _copied(X: Rows, rows: slice) -> Rows:
    """Select rows that a model may write to."""
    return deepcopy(take(X, rows))


def finite_log_odds(outputs: Array) -> Array:
    """Put one query's infinite outputs, such as a forest's, just beyond the rest."""
    is_finite = np.isfinite(outputs)
    limit = np.abs(outputs).max(axis=0, where=is_finite, initial=0) + np.log(2)
    return np.clip(outputs, -limit, limit)
