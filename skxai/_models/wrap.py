"""Estimators around models that do not follow scikit-learn's interface."""

from importlib import import_module
from typing import Any

import numpy as np

from .._utils.optional import is_instance, require
from .._utils.typing import Estimator, Rows
from .boosting.lightgbm_native import LightGBMBooster
from .boosting.native import NativeBooster, WrappedClassifier, WrappedRegressor
from .boosting.xgboost_native import XGBoostBooster
from .copying import is_transformers_pipeline


def wrap(model: Any, *, criterion: Any = None, classes: Rows = None) -> Estimator:
    """Make a fitted estimator from a torch module, transformers pipeline or booster.

    The model is copied, and is never moved, trained or changed.

    Parameters
    ----------
    model : torch.nn.Module, transformers.Pipeline, xgboost.Booster or lightgbm.Booster
        A trained model. A pipeline must classify texts or images. A booster's
        objective says whether it is a classifier.
    criterion : torch loss module, its class, or callable, optional
        The loss that trained a module or a pipeline's model. By default, the one in a
        transformers model's config, or else cross-entropy, whether the module ends in
        logits, a softmax or one sigmoid. Under a loss of your own, the module is a
        classifier if `classes` is given.
    classes : array-like of shape (n_classes,), optional
        The labels that a classifier's 0, 1, ... stand for. By default, those in a
        transformers model's config, or else those numbers.

    Returns
    -------
    estimator
        A fitted classifier or regressor, for any explainer or as a Pipeline's end. For
        a module it is a skorch net. For a transformers pipeline it is a Pipeline of
        the tokenizer or image processor and that net, and takes raw texts or pictures.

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
    if is_instance(model, "torch.nn.Module"):
        _import_net_classes()
        from .torch.wrapping import wrap_module

        return wrap_module(model, criterion, classes)
    if is_transformers_pipeline(model):
        _import_net_classes()
        from .torch.huggingface import wrap_pipeline

        return wrap_pipeline(model, criterion, classes)
    if criterion is not None:
        raise ValueError(
            "criterion is for torch modules. A booster knows its own loss."
        )
    return _wrap_booster(model, classes)


def _import_net_classes() -> None:
    require("skorch", extra="torch")
    import_module("skxai.wrapped")  # or cloudpickle would send the classes by value


def _wrap_booster(model: Any, classes: Rows) -> Estimator:
    native: NativeBooster
    if is_instance(model, "xgboost.Booster"):
        native = XGBoostBooster(model)
    elif is_instance(model, "lightgbm.Booster"):
        native = LightGBMBooster(model)
    else:
        advice = " Pass it to an explainer as it is." * hasattr(model, "fit")
        raise TypeError(
            "wrap takes a torch module, a transformers pipeline, an xgboost.Booster or "
            f"a lightgbm.Booster, but got {type(model).__name__}.{advice}"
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
