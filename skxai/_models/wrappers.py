"""Seeing through Pipelines, searches and frozen estimators, and copying them."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, TypeVar

from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .._utils.optional import is_instance
from .._utils.pickling import with_attributes
from .._utils.sklearn_private import BaseSearchCV
from .._utils.typing import Estimator, Rows

T = TypeVar("T")


def is_net(estimator: Estimator) -> bool:
    """Tell whether `estimator` is a skorch net."""
    return is_instance(estimator, "skorch.NeuralNet")


def is_function(estimator: Estimator) -> bool:
    """Tell whether the model is a plain callable."""
    return callable(estimator) and not hasattr(estimator, "fit")


def is_fitted(estimator: Estimator) -> bool:
    """Tell whether `estimator` is fitted. An initialised net and a function are."""
    if is_function(estimator):
        return True
    while isinstance(estimator := thaw(estimator), Pipeline):
        estimator = estimator.steps[-1][1]
    if is_net(estimator):  # skorch's answer to scikit-learn differs by version
        return estimator.initialized_
    try:
        check_is_fitted(estimator)
    except (NotFittedError, TypeError):
        return False
    return True


def thaw(estimator: Estimator) -> Estimator:
    """Return the estimator inside any number of `FrozenEstimator`."""
    while isinstance(estimator, FrozenEstimator):
        estimator = estimator.estimator
    return estimator


def flatten(estimator: Estimator) -> list[Estimator]:
    """List the steps that data goes through when a fitted `estimator` predicts."""
    estimator = thaw(estimator)
    if isinstance(estimator, BaseSearchCV):
        check_is_fitted(estimator)
        if not estimator.refit:
            raise ValueError("The search has refit=False, so it holds no fitted model.")
        return flatten(estimator.best_estimator_)
    if isinstance(estimator, Pipeline):
        return [step for _, part in estimator.steps for step in flatten(part)]
    # imbalanced-learn's samplers act in `fit` alone.
    skipped = estimator in (None, "passthrough") or hasattr(estimator, "fit_resample")
    return [] if skipped else [estimator]


def split_pipeline(estimator: Estimator) -> tuple[list[Estimator], Estimator]:
    """Return a fitted estimator's preprocessing steps and its final estimator."""
    *steps, final = flatten(estimator)
    return steps, final


def find_explainer(obj: Estimator, X: Rows) -> tuple[Estimator, Rows]:
    """Return the explainer in a Pipeline or search, and `X` as it would get it."""
    for step in flatten(obj):
        if hasattr(step, "explain"):
            return step, X
        if X is not None and hasattr(step, "transform"):
            X = step.transform(X)
    raise TypeError(
        f"This {type(obj).__name__} holds no explainer. Wrap the model in one first, "
        "as in KSDExplainer(model).fit(X_train, y_train)."
    )


def weight_params(estimator: Estimator, sample_weight: Any) -> dict[str, Any]:
    """Return the arguments of `fit` that take sample weights to the last step."""
    if sample_weight is None:
        return {}
    prefix = ""
    while not get_config()["enable_metadata_routing"]:
        if isinstance(estimator, Pipeline):
            name, estimator = estimator.steps[-1]
            prefix += f"{name}__"
        elif isinstance(estimator, BaseSearchCV):
            estimator = estimator.estimator
        else:
            break
    return {f"{prefix}sample_weight": sample_weight}


def check_trainable(estimator: Estimator) -> None:
    """Refuse to train a net whose module may hold pretrained weights."""
    for net in _nets(estimator):
        if is_instance(net.module, "torch.nn.Module") and not net.initialized_:
            raise ValueError(
                "The skorch net holds a module instance, which may be pretrained, but "
                "is not initialised. Call .initialize() on it to explain the weights "
                "as they are, or .fit(X, y) to train them first."
            )


def snapshot(estimator: Estimator) -> Estimator:
    """Return a copy that no later change to `estimator` reaches.

    A function may hold anything, so it is copied only if it is an estimator's method.
    """
    owner = getattr(estimator, "__self__", None)
    if is_function(estimator) and not hasattr(owner, "fit"):
        return estimator
    return deepcopy(portable(thaw(estimator)))


def portable(obj: Any) -> Any:
    """Return what to pickle in place of `obj`, which may hold skorch nets.

    skorch saves its module with plain pickle, which cannot send a class defined in
    a script or notebook to a worker. The stand-ins leave the module to the outer
    pickler, and load as ordinary nets.
    """
    stand_ins = {
        id(net): _NetStandIn(net)
        for net in _nets(obj)
        # Only skorch's own way lets a GPU's net load where there is no GPU.
        if str(net.device) == "cpu"
        or getattr(net.module, "__module__", 0) == "__main__"
    }
    return deepcopy(obj, stand_ins) if stand_ins else obj


class _NetStandIn:
    def __init__(self, net: Estimator) -> None:
        self.net = net

    def __reduce__(self) -> tuple[Any, ...]:
        key = "cuda_dependent_attributes_"  # those that skorch pickles on its own
        state = replaced(self.net, **{key: []}).__getstate__()
        return object.__new__, (type(self.net),), state | {key: getattr(self.net, key)}


def replaced(obj: T, **attributes: Any) -> T:
    """Return a shallow copy with some other attributes, bypassing pickling hooks."""
    return with_attributes(object.__new__(type(obj)), vars(obj) | attributes)


def _nets(obj: Any) -> Iterator[Estimator]:
    """Find the skorch nets in an estimator, however it nests them."""
    if is_net(obj):
        yield obj
    elif isinstance(obj, BaseEstimator):
        yield from _nets(list(vars(obj).values()))
    elif isinstance(obj, list | tuple):
        for item in obj:
            yield from _nets(item)
