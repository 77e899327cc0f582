"""Estimators around models that do not follow scikit-learn's interface."""

from typing import Any

import numpy as np

from .._utils.optional import is_instance
from .._utils.typing import Estimator, Rows
from .boosting.lightgbm_native import LightGBMBooster
from .boosting.native import NativeBooster, WrappedClassifier, WrappedRegressor
from .boosting.xgboost_native import XGBoostBooster


def wrap(model: Any, *, classes: Rows = None) -> Estimator:
    """Make a fitted estimator from a native XGBoost or LightGBM booster.

    The booster is copied, and is never trained or changed. The estimator predicts as
    the booster's own `predict` does by default, from arrays, frames or sparse matrices.

    Parameters
    ----------
    model : xgboost.Booster or lightgbm.Booster
        A trained booster. Its objective says whether it is a classifier.
    classes : array-like of shape (n_classes,), optional
        The labels that a classifier's 0, 1, ... stand for. By default, those numbers.

    Returns
    -------
    estimator
        A fitted classifier or regressor, for any explainer or as a Pipeline's end.

    Examples
    --------
    >>> import lightgbm
    >>> import skxai
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> settings = {"objective": "multiclass", "num_class": 3, "verbose": -1}
    >>> booster = lightgbm.train(settings, lightgbm.Dataset(X, y), 20)
    >>> explainer = skxai.InfluenceExplainer(skxai.wrap(booster)).fit(X, y)
    >>> explainer.explain(X[[0, 100]]).labels
    array([0, 1])
    """
    native: NativeBooster
    if is_instance(model, "xgboost.Booster"):
        native = XGBoostBooster(model)
    elif is_instance(model, "lightgbm.Booster"):
        native = LightGBMBooster(model)
    else:
        advice = " Pass it to an explainer as it is." * hasattr(model, "fit")
        raise TypeError(
            "wrap takes an xgboost.Booster or a lightgbm.Booster, but got "
            f"{type(model).__name__}.{advice}"
        )
    if not native.n_classes:
        if classes is not None:
            raise ValueError(
                "classes is for a classifier, but the booster's objective is neither "
                "binary nor multiclass. Leave it out."
            )
        return WrappedRegressor(native)
    classes = np.arange(native.n_classes) if classes is None else np.array(classes)
    if classes.shape != (native.n_classes,) or len(set(classes)) < len(classes):
        raise ValueError(
            f"classes must list the booster's {native.n_classes} labels, each once, "
            f"but is {classes.tolist()}."
        )
    return WrappedClassifier(native, classes)


wrap.__module__ = "skxai"  # the name under which a saved estimator finds it
