"""Telling whether an estimator is fitted, and copying it."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, TypeVar

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .._utils.digest import digest
from .._utils.optional import is_instance
from .._utils.pickling import with_attributes
from .._utils.typing import Estimator

T = TypeVar("T")


def is_net(estimator: Estimator) -> bool:
    """Tell whether `estimator` is a skorch net."""
    return is_instance(estimator, "skorch.NeuralNet")


def is_transformers_pipeline(model: Any) -> bool:
    """Tell whether `model` is one of Hugging Face's pipelines."""
    return is_instance(model, "transformers.pipelines.base.Pipeline")


def check_wrapped(model: Any) -> None:
    """Refuse a model that has yet to go through `skxai.wrap`."""
    bare = "torch.nn.Module", "xgboost.Booster", "lightgbm.Booster"
    if is_transformers_pipeline(model) or any(is_instance(model, c) for c in bare):
        raise TypeError(
            f"A {type(model).__name__} is no estimator. Pass skxai.wrap(model) in its "
            "place."
        )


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


def check_trainable(estimator: Estimator) -> None:
    """Refuse to train a net whose module may hold pretrained weights."""
    for net in _nets(estimator):
        if is_instance(net.module, "torch.nn.Module") and not net.initialized_:
            raise ValueError(
                "The skorch net holds a module instance, which may be pretrained, but "
                "is not initialised. Call .initialize() on it to explain the weights "
                "as they are, or .fit(X, y) to train them first."
            )


def check_splits(estimators: Any) -> None:
    """Refuse a restored net that may or may not have held out rows."""
    for net in _nets(estimators):
        from .torch.splits import check_restored

        check_restored(net)


def snapshot(estimator: Estimator) -> Estimator:
    """Return a copy that no later change to `estimator` reaches.

    A function may hold anything, so it is copied only if it is an estimator's method.
    """
    if isinstance(estimator, list):
        return list(map(snapshot, estimator))
    owner = getattr(estimator, "__self__", None)
    if is_function(estimator) and not hasattr(owner, "fit"):
        return estimator
    stand_ins = _with_stand_ins(thaw(estimator), list(_nets(estimator)))
    # A FrozenEstimator lends its model's `__deepcopy__`, whose copy is not frozen.
    frozen = {
        id(part): FrozenEstimator(snapshot(part))
        for part in nested(stand_ins)
        if isinstance(part, FrozenEstimator) and hasattr(part, "__deepcopy__")
    }
    return deepcopy(stand_ins, frozen | _without_graphs(estimator))


def _without_graphs(obj: Any) -> dict[int, Any]:
    """Return a memo with which `deepcopy` takes the modules in `obj`.

    It refuses a tensor that has a graph, such as the weight of a pruned layer.
    """
    parts = [obj] if isinstance(obj, dict) else map(vars, _nets(obj))
    modules = [
        m for p in parts for m in p.values() if is_instance(m, "torch.nn.Module")
    ]
    kept = [
        list(vars(part).values()) for module in modules for part in module.modules()
    ]
    return {
        id(tensor): tensor.detach().clone()
        for tensor in nested(kept, (list, tuple, dict))
        if getattr(tensor, "grad_fn", None) is not None
    }


def is_same_model(given: Any, copy: Any) -> bool:
    """Tell whether a model, or a list of them, is still as its `snapshot`."""
    given = list(map(thaw, given)) if isinstance(given, list | tuple) else thaw(given)
    if given is copy or given is None:
        return False
    # Some libraries' models are not the same after their first copy, only after it.
    return digest(given) == digest(copy) or digest(snapshot(given)) == digest(
        snapshot(copy)
    )


def portable(obj: Any) -> Any:
    """Return what to pickle in place of `obj`, which may hold skorch nets.

    skorch saves its module with plain pickle, which cannot send a class defined in
    a script or notebook to a worker. The stand-ins leave the module to the outer
    pickler, and load as ordinary nets.
    """
    nets = [
        net
        for net in _nets(obj)
        # Only skorch's own way lets a GPU's net load where there is no GPU.
        if str(net.device) == "cpu"
        or getattr(net.module, "__module__", 0) == "__main__"
    ]
    return _with_stand_ins(obj, nets)


def _with_stand_ins(obj: Any, nets: list[Estimator]) -> Any:
    stand_ins = {id(net): _NetStandIn(net) for net in nets}
    return deepcopy(obj, stand_ins | _without_graphs(obj)) if nets else obj


class _NetStandIn:
    def __init__(self, net: Estimator) -> None:
        self.net = net

    def __reduce__(self) -> tuple[Any, ...]:
        key = "cuda_dependent_attributes_"  # those that skorch pickles on its own
        state = replaced(self.net, **{key: []}).__getstate__()
        return object.__new__, (type(self.net),), state | {key: getattr(self.net, key)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Estimator:
        memo |= _without_graphs(self.net) | memo
        new, arguments, state = self.__reduce__()
        (twin := new(*arguments)).__setstate__(deepcopy(state, memo))
        return twin


def replaced(obj: T, **attributes: Any) -> T:
    """Return a shallow copy with some other attributes, bypassing pickling hooks."""
    return with_attributes(object.__new__(type(obj)), vars(obj) | attributes)


def nested(obj: Any, through: tuple[type, ...] = (list, tuple)) -> Iterator[Any]:
    """Yield an estimator and its attributes, and theirs, but not a net's or a frozen's.

    Containers of the types in `through` are opened.
    """
    if isinstance(obj, through):
        for item in obj.values() if isinstance(obj, dict) else obj:  # type: ignore[attr-defined]
            if not isinstance(item, str | int | float | None):
                yield from nested(item, through)
        return
    yield obj
    if isinstance(obj, BaseEstimator) and not (is_net(obj) or thaw(obj) is not obj):
        yield from nested(list(vars(obj).values()), through)


def _nets(obj: Any) -> Iterator[Estimator]:
    """Find the skorch nets in an estimator, however it nests them."""
    for part in nested(obj):
        if is_net(part):
            yield part
        elif isinstance(part, FrozenEstimator):
            yield from _nets(part.estimator)
