"""What all explainers share: their model, cloning, saving, caching and workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._models import adapt
from .._models.compose.pipeline import find_explainer
from .._models.copying import (
    check_trainable,
    check_wrapped,
    is_fitted,
    is_function,
    is_same_model,
    portable,
    snapshot,
    thaw,
)
from .._models.importance import RankedColumns
from .._utils.blocks import check_fits
from .._utils.cache import cached, key_of
from .._utils.checksum import checksum
from .._utils.optional import is_instance
from .._utils.parallel import map_blocks
from .._utils.pickling import Storable, with_attributes
from .._utils.rows import as_rows, is_dataset, n_rows, not_empty
from .._utils.sklearn_private import HasMethods, Interval
from .._utils.typing import Estimator, Rows

T = TypeVar("T")

_MODEL_PARAMETERS = ("estimator", "copies")
# The private attributes that a saved explainer holds. They are all plain data.
_STORED = {
    "_fitted_params",
    "_is_fitted",
    "_metadata_request",
    "_row_shape",
    "_seed",
    "_sklearn_output_config",
}
# Scoring fewer pairs of rows takes about as long as starting joblib's threads.
_PAIRS_WORTH_THREADS = 2**24


def explain(obj: Estimator, X: Rows, y: Rows = None) -> Any:
    """Explain `X` with the explainer inside a fitted search or Pipeline.

    Parameters
    ----------
    obj : explainer, Pipeline or search
        A fitted explainer, or any nesting of fitted Pipelines and searches that
        holds one. The steps before it transform `X`, and those after it are ignored.
    X : array-like
        The raw rows to explain.
    y : label or array-like of shape (n_queries,), optional
        The class to explain for each row. By default, the predicted one.

    Returns
    -------
    explanation
        What the explainer's `explain` returns, showing the raw rows of `X`.

    Examples
    --------
    >>> import skxai
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> X, y = load_wine(return_X_y=True)
    >>> explainer = skxai.KSDExplainer(LogisticRegression())
    >>> pipeline = make_pipeline(StandardScaler(), explainer).fit(X, y)
    >>> skxai.explain(pipeline, X[[0, 100]]).labels
    array([0, 1])
    """
    explainer, inputs = find_explainer(obj, X)
    return replace(explainer.explain(inputs, y), queries=as_rows(X))


class BaseExplainer(Storable, TransformerMixin, BaseEstimator, ABC):
    """An estimator that explains another one, fitted or not."""

    _parameter_constraints: dict[str, list[Any]] = {
        "estimator": [HasMethods("fit")],
        "batch_size": [Interval(Integral, 1, None, closed="left"), None],
        "memory": [str, Path, HasMethods("cache"), None],
        "n_jobs": [Integral, None],
        "output_index": [Interval(Integral, 0, None, closed="left"), None],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }
    _added_in_format: dict[int, dict[str, Any]] = {2: {"output_index": None}}
    estimator: Estimator
    output_index: int | None
    batch_size: int | None
    memory: Any = None
    n_jobs: int | None
    random_state: Any
    verbose: int
    X_train_: Rows
    _n_features_out: int

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        # Reading the signature anew is a tenth of a small fit.
        return super()._get_param_names()

    def __sklearn_clone__(self) -> Self:
        # A plain clone would be unfitted, so a search would explain another model.
        params = {
            name: _frozen(value)
            if name in _MODEL_PARAMETERS
            else clone(value, safe=False)
            for name, value in self.get_params(deep=False).items()
        }
        twin = type(self)(**params)
        for name in vars(self).keys() & {"_metadata_request", "_sklearn_output_config"}:
            setattr(twin, name, clone(getattr(self, name), safe=False))
        return twin

    def _dump(self) -> dict[str, Any]:
        if self.__sklearn_is_fitted__() and checksum(self.X_train_) != self._checksum:
            raise ValueError(
                "The rows given to fit have since been changed in place, so a saved "
                "explainer would load with other results. Call fit again."
            )
        state = {
            name: value
            for name, value in vars(self).items()
            if not name.startswith("_") or name in _STORED
        }
        for name in (
            state.keys() & {*_MODEL_PARAMETERS} if self.__sklearn_is_fitted__() else ()
        ):
            # The private copy stands for the user's model, unless that has changed.
            if is_same_model(state[name], state[f"{name}_"]):
                state[f"_{name}_is_frozen"] = isinstance(
                    state.pop(name), FrozenEstimator
                )
        models = state.keys() & {*_MODEL_PARAMETERS, "estimator_", "copies_"}
        return state | {name: portable(state[name]) for name in models}

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        new = super()._migrate(state, version)
        if "_fitted_params" in state:
            added = (new.keys() - state.keys()) & set(self._get_param_names())
            new["_fitted_params"] |= {name: new[name] for name in added}
        return new

    def _load(self, state: dict[str, Any]) -> None:
        for name in _MODEL_PARAMETERS:
            if (is_frozen := state.pop(f"_{name}_is_frozen", None)) is not None:
                model = snapshot(state[f"{name}_"])
                state[name] = FrozenEstimator(model) if is_frozen else model
        with_attributes(self, state)
        if self.__sklearn_is_fitted__():
            # `set_params` may have followed `fit`, and the cache may be out of reach.
            quiet = {"memory": None, "n_jobs": 1, "verbose": 0}
            params = self.get_params(deep=False)
            with_attributes(self, self._fitted_params | quiet)
            self._checksum = checksum(self.X_train_)
            self._rebuild()
            with_attributes(self, params)
            self._identify_model()

    @abstractmethod
    def _rebuild(self) -> None:
        """Make the private helpers again from the public attributes and `_STORED`."""

    def __sklearn_is_fitted__(self) -> bool:
        return getattr(self, "_is_fitted", False)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        if hasattr(self.estimator, "__sklearn_tags__"):
            accepted = get_tags(self.estimator).input_tags
            tags.input_tags.sparse = accepted.sparse
            tags.input_tags.allow_nan = accepted.allow_nan
        return tags

    def _validate_params(self) -> None:
        check_wrapped(self.estimator)
        super()._validate_params()

    def _fit_model(self, X: Rows, y: Rows, **fit_params: Any) -> None:
        """Set `estimator_` to a private copy of the model, trained if it was not."""
        self._is_fitted = False
        self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        self._fitted_params = {
            name: value
            for name, value in self.get_params(deep=False).items()
            if name not in _MODEL_PARAMETERS
        }
        self._check_columns(X, reset=True)
        if self.estimator is None:
            self.estimator_ = None
        elif is_fitted(self.estimator):
            self.estimator_ = snapshot(self.estimator)
        else:
            check_trainable(self.estimator)
            self.estimator_ = self._train(thaw(self.estimator), X, y, **fit_params)

    def _train(
        self, estimator: Estimator, X: Rows, y: Rows, **params: Any
    ) -> Estimator:
        return clone(estimator).fit(X, y, **params)

    def _keep_rows(self, X: Rows) -> None:
        """Set `X_train_` without copying data. A frame's later columns stay out."""
        self.X_train_ = X.copy(deep=False) if hasattr(X, "iloc") else X
        if is_instance(X, "polars.DataFrame") or is_instance(X, "polars.Series"):
            self.X_train_ = X.clone()  # which shares the data until one is written to
        self._checksum = checksum(X)

    def _adapt(self, X: Rows) -> Rows:
        """Set `_model`, and return `X` as its last step gets it."""
        self._model, inputs = adapt(
            self.estimator_, not_empty(X), self.batch_size, self.output_index
        )
        self._identify_model()
        return inputs

    def _check_model(self) -> None:
        """Refuse a model whose outputs are ambiguous, or not what its adapter reads."""
        self._model.targets.check_choice()
        if fault := self._model.find_fault():
            raise ValueError(fault)

    def _identify_model(self) -> None:
        """Hash what every cached result depends on."""
        self._model_key = None
        if self.memory is not None and self.estimator_ is not None:
            model = self._model.identity()
            layer = self._fitted_params.get("layer")
            self._model_key = key_of(model, self.X_train_, layer, self._seed)

    def _check_columns(self, X: Rows, *, reset: bool) -> None:
        shape = getattr(X, "shape", ())[1:]
        if reset:
            self._row_shape = shape
        if isinstance(X, Mapping) or is_dataset(X):
            return
        if self._row_shape and not shape:
            raise ValueError(
                f"X must hold rows of shape {self._row_shape}, but has one dimension. "
                "Reshape your data: one query is X[[i]], or X.iloc[[i]] for a frame."
            )
        is_as_in_fit = type(X) is np.ndarray and shape == self._row_shape
        if reset or not is_as_in_fit or hasattr(self, "feature_names_in_"):
            validate_data(self, X, reset=reset, skip_check_array=True)
        if len(self._row_shape) > 1 and shape != self._row_shape:
            raise ValueError(
                f"The rows of X have shape {shape}, but those given to fit had shape "
                f"{self._row_shape}."
            )

    def _ranked_columns(self) -> RankedColumns:
        """Order a table's columns for a result that shows training rows."""
        return RankedColumns(self._model.raw_response, self.X_train_)

    def _cached(self, function: Callable[[], T], *key: Any) -> T:
        """Call `function`, whose result depends on no parameter outside `key`."""
        if self._model_key is None:
            return function()
        return cached(self.memory, function, self._model_key, *key)

    def _map(
        self, function: Callable[..., T], *parts: Rows, size: int, title: str
    ) -> Iterator[T]:
        """Run `function` on blocks of `batch_size`, or else `size`, rows of `parts`."""
        is_large = n_rows(parts[0]) * self._n_features_out >= _PAIRS_WORTH_THREADS
        return map_blocks(
            function,
            *parts,
            size=self.batch_size or size,
            n_jobs=self.n_jobs,
            prefer=self._preferred_workers(is_large),
            progress=title if self.verbose else None,
        )

    def _preferred_workers(self, is_large: bool) -> str | None:
        is_busy = self.estimator_ is not None and self._model.has_own_threads
        return "threads" if is_large and not is_busy else None

    def _check_size(self, X: Rows) -> None:
        check_is_fitted(self)
        check_fits(
            "The result of transform",
            (n_rows(X), self._n_features_out),
            "Use explain, which keeps only the top rows, or pass fewer queries.",
        )


def _frozen(model: Any) -> Any:
    """Clone a model, or a list of them, unless it is fitted."""
    if isinstance(model, list | tuple):
        return [_frozen(each) for each in model]
    if is_function(model):
        return model
    return (
        FrozenEstimator(thaw(model)) if is_fitted(model) else clone(model, safe=False)
    )
