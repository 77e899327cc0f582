"""Training an estimator so that what happened at random can be told afterwards."""

from copy import deepcopy
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.random import RandomState
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.feature_selection import SelectorMixin, VarianceThreshold
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags

from ..._utils.optional import is_instance
from ..._utils.typing import Array, Estimator, Rows
from ..copying import nested

# Saved explainers hold this attribute, so its name and form are part of the format.
_RECORD = "skxai_record_"


def is_sampler(step: Estimator) -> bool:
    """Tell whether a step changes which rows are trained on, as imblearn's do."""
    return hasattr(type(step), "fit_resample") and not isinstance(step, Pipeline)


def is_cross_fitted(step: Estimator) -> bool:
    """Tell whether a step is known to give other values in training than later."""
    library = type(step).__module__.partition(".")[0]
    return isinstance(step, TargetEncoder) or library == "category_encoders"


def is_supervised(step: Estimator) -> bool:
    """Tell whether a step's values carry the labels of the rows that fitted it."""
    return any(
        isinstance(part, SelectorMixin) or get_tags(part).target_tags.required
        for part in nested(step)
        if isinstance(part, TransformerMixin)
        and isinstance(part, BaseEstimator)
        and not (is_cross_fitted(part) or isinstance(part, VarianceThreshold))
    )


def is_seeded(obj: Any) -> bool:
    """Tell whether `obj` has a seed that a second run would start from again."""
    return isinstance(getattr(obj, "random_state", None), Integral)


def seeded(estimator: Estimator, seed: int, *, reseed: bool = False) -> Estimator:
    """Return a clone in which every estimator and splitter without a seed has one.

    With `reseed` so has one with a generator, which training has moved on.
    """
    twin, rng = clone(estimator), np.random.default_rng(seed)
    for part in nested(twin, through=(list, tuple, dict)):
        own = getattr(part, "__dict__", {}).get("random_state", 0)
        if is_instance(part, "xgboost.XGBModel") or is_instance(
            part, "lightgbm.LGBMModel"
        ):
            continue  # their None stands for a fixed seed
        # A splitter's generator would have moved on by the time of a replay.
        if own is None or (
            isinstance(own, RandomState) and (reseed or hasattr(part, "split"))
        ):
            part.random_state = int(rng.integers(2**31 - 1))
    return twin


def for_other_rows(estimator: Estimator, seed: int) -> Estimator:
    """Return a `seeded` clone without folds that list the training rows' positions."""
    twin = seeded(estimator, seed, reseed=True)
    for part in nested(twin):
        folds = getattr(part, "__dict__", {}).get("cv")
        if isinstance(folds, list | tuple | PredefinedSplit):
            part.cv = 5
    return twin


def fit_on_record(
    estimator: Estimator, seed: int, X: Rows, y: Rows, **params: Any
) -> Estimator:
    """Train a seeded clone. Steps that take no seed keep what they passed on."""
    twin = seeded(estimator, seed)
    for step in nested(twin):
        if (is_sampler(step) or is_cross_fitted(step)) and not is_seeded(step):
            _start_recording(step)
    twin.fit(X, y, **params)
    for step in nested(twin):
        if is_sampler(step) or is_cross_fitted(step):
            for name in "fit_resample", "fit_transform", "__sklearn_clone__":
                vars(step).pop(name, None)
    return twin


def recorded(step: Estimator, y: Array) -> Any:
    """Return what a step passed on in training, if it was recorded on these labels."""
    labels, output = getattr(step, _RECORD, ([], None))
    return deepcopy(output) if np.array_equal(labels, y.ravel()) else None


def _start_recording(step: Estimator) -> Estimator:
    # On the instance, so that the step keeps its class and its parameters' names.
    method = "fit_resample" if is_sampler(step) else "fit_transform"
    setattr(step, method, partial(_record, step, method))
    step.__sklearn_clone__ = partial(_recording_clone, step)
    return step


def _recording_clone(step: Estimator) -> Estimator:
    return _start_recording(BaseEstimator.__sklearn_clone__(step))


def _record(step: Estimator, method: str, X: Rows, y: Rows, **params: Any) -> Any:
    output = getattr(type(step), method)(step, X, y, **params)
    setattr(step, _RECORD, (np.array(y).ravel(), deepcopy(output)))
    return output
