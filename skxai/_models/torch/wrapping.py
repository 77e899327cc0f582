"""Fitted skorch nets around torch modules that were trained some other way."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from skorch import NeuralNetClassifier, NeuralNetRegressor
from torch import Tensor, nn
from torch.utils.data import default_collate

from ..._utils.optional import is_instance
from ..._utils.rows import LABEL_KEYS, as_rows, is_dataset, is_frame
from ..._utils.typing import Array, Estimator, Rows
from ..copying import snapshot
from ..targets import Targets
from .link import Squashing
from .loading import Pairs, from_frame
from .modules import make_leaves
from .tensors import main_tensor, map_fields

T = TypeVar("T")

_BINARY_LOSSES = nn.BCELoss, nn.BCEWithLogitsLoss
_CLASS_LOSSES = (
    *_BINARY_LOSSES,
    nn.CrossEntropyLoss,
    nn.NLLLoss,
    nn.MultiMarginLoss,
    nn.MultiLabelSoftMarginLoss,
)
_FUNCTIONS = {
    nn.functional.cross_entropy: nn.CrossEntropyLoss,
    nn.functional.nll_loss: nn.NLLLoss,
    nn.functional.binary_cross_entropy: nn.BCELoss,
    nn.functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}
_PROBLEMS = {
    "regression": nn.MSELoss,
    "multi_label_classification": nn.BCEWithLogitsLoss,
}


def public(cls: type[T]) -> type[T]:
    """Have saved files name a class where it is exported, not where its code is."""
    cls.__module__ = "skxai.wrapped"
    return cls


@public
class FunctionLoss(nn.Module):
    """A loss function as the module that skorch expects."""

    def __init__(self, function: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, output: Any, y: Tensor) -> Tensor:
        return self.function(output, y)


class _Wrapped:
    """Feeds a module what its `forward` takes, from arrays, dicts or Datasets."""

    module_: nn.Module
    criterion_: nn.Module

    @property
    def arity(self) -> tuple[int, int]:
        """The least and the most positional arguments that the module takes."""
        parameters = _parameters(self.module_).values()
        own = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return sum(p.default is p.empty for p in own), len(own)

    def set_params(self, **params: Any) -> Any:
        # skorch refuses these on an initialised net, having nothing to initialise.
        for name in [name for name in params if re.match("iterator_.*__", name)]:
            setattr(self, name, params.pop(name))
        return super().set_params(**params)  # type: ignore[misc]

    def get_dataset(self, X: Rows, y: Rows = None) -> Rows:
        if is_frame(X := as_rows(X)):
            X = from_frame(self.module_, X)
        is_items = isinstance(X, list) and isinstance(X[0], Mapping)
        if not (is_dataset(X) or is_items):
            return super().get_dataset(X, y)  # type: ignore[misc]
        has_own_collation = "iterator_valid__collate_fn" in vars(self)
        return X if has_own_collation else Pairs(self, X, y)

    def get_iterator(self, dataset: Rows, training: bool = False) -> Any:
        loader = super().get_iterator(dataset, training)  # type: ignore[misc]
        if isinstance(dataset, Pairs) and loader.collate_fn is default_collate:
            loader.collate_fn = dataset.collate
        return loader

    def infer(self, x: Any, **fit_params: Any) -> Any:
        if isinstance(x, list | tuple) and self.arity[1] >= len(x) > 1:
            x = dict(zip(_parameters(self.module_), x, strict=False))
        if isinstance(x, Mapping):
            x = _trimmed(_accepted(self.module_, x))
        dtype = next(
            p.dtype for p in self.module_.parameters() if p.is_floating_point()
        )

        def cast(_: str, field: Any) -> Tensor:
            field = torch.as_tensor(field)
            return field.to(dtype) if field.is_floating_point() else field

        output = super().infer(map_fields(cast, x), **fit_params)  # type: ignore[misc]
        if isinstance(output, Mapping) or _is_torchs(self.criterion_):
            output = main_tensor(output)
        is_binary = isinstance(self.criterion_, _BINARY_LOSSES)
        return output.squeeze(1) if is_binary and output.ndim == 2 else output


def _is_torchs(criterion: Any) -> bool:
    return type(criterion).__module__.startswith("torch.nn.")


def _parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    """Return the arguments of a module, or of the one that it compiles or spreads."""
    module = module.module if isinstance(module, nn.DataParallel) else module
    forward = getattr(module, "_orig_mod", module).forward
    if schema := getattr(forward, "schema", None):  # of TorchScript
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return {a.name: inspect.Parameter(a.name, kind) for a in schema.arguments[1:]}
    return inspect.signature(forward).parameters


def _accepted(module: nn.Module, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the labels, and columns such as the raw text or an id."""
    parameters = _parameters(module)
    takes_any = not is_instance(module, "transformers.PreTrainedModel") and any(
        p.kind is p.VAR_KEYWORD for p in parameters.values()
    )
    return {
        name: field
        for name, field in fields.items()
        if name not in LABEL_KEYS
        and (name in parameters or (takes_any and hasattr(field, "shape")))
    }


def _trimmed(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the last tokens where they are padding in every row of the batch."""
    mask = fields.get("attention_mask")
    if mask is None or "input_ids" not in fields or mask.ndim != 2:
        return fields
    used = torch.as_tensor(mask).any(dim=0).nonzero()
    length = int(used[-1]) + 1 if len(used) else 1
    return {
        name: field[:, :length] if field.shape == mask.shape else field
        for name, field in fields.items()
    }


@public
class WrappedRegressor(_Wrapped, NeuralNetRegressor):
    """A module that predicts numbers."""


@public
class WrappedClassifier(_Wrapped, NeuralNetClassifier):
    """A module that scores classes."""

    def fit(self, X: Rows, y: Rows = None, **fit_params: Any) -> Any:
        """Train for `max_epochs`, which `wrap` leaves at 0. `y` may hold names."""
        if (
            y is not None
            and self.classes is not None
            and np.asarray(y).dtype.kind in "OU"
        ):
            y = Targets(np.asarray(self.classes)).encode(y)
        return super().fit(X, y, **fit_params)

    def predict(self, X: Rows) -> Array:
        """Return the classes' names, where skorch would give their positions."""
        proba = self.predict_proba(X)
        if proba[0].size == 1:  # the one logit of a loss that skorch does not know
            proba = np.column_stack([0 * proba, proba])
        positions = proba.argmax(axis=1)
        is_named = self.classes is not None and positions.ndim == 1
        return np.asarray(self.classes)[positions] if is_named else positions


@public
class LogitClassifier(WrappedClassifier):
    """One under cross-entropy, whether it ends in logits, a softmax or a sigmoid."""

    def infer(self, x: Any, **fit_params: Any) -> Tensor:
        with Squashing() as squashing:
            output = super().infer(x, **fit_params)
        logits = squashing.undo(output)[1]
        if logits.ndim == 2 and logits.shape[1] > 1:
            return logits
        return nn.functional.pad(logits.reshape(-1, 1), (1, 0))


def wrap_module(module: nn.Module, criterion: Any, classes: Rows) -> Estimator:
    """Return an initialised net around a copy of `module`, on the module's device."""
    module = snapshot({"module": module})["module"].eval()
    if not list(module.parameters()):
        raise ValueError(f"{type(module).__name__} has no parameters to explain.")
    make_leaves(module.parameters())
    if is_instance(module, "transformers.PreTrainedModel"):
        # Training with checkpointed activations leaves a hook that cannot be saved.
        with suppress(AttributeError):
            module.disable_input_require_grads()
    config = getattr(module, "config", None)
    if is_instance(config, "transformers.PretrainedConfig"):
        criterion, classes = _from_config(config, criterion, classes)
    criterion = _as_module(nn.CrossEntropyLoss if criterion is None else criterion)
    options: dict[str, Any] = {
        "device": next(module.parameters()).device,
        "batch_size": 128 if config is None else 32,
        "train_split": None,
        "max_epochs": 0,
        "verbose": 0,
    }
    is_classifier = isinstance(criterion, _CLASS_LOSSES)
    if not is_classifier and classes is not None and _is_torchs(criterion):
        raise ValueError(
            f"classes is for a classifier, but {type(criterion).__name__} is a "
            "regressor's loss. Leave it out."
        )
    if not is_classifier and classes is None:
        return WrappedRegressor(module, criterion=criterion, **options).initialize()
    if classes is not None:
        options["classes"] = names = np.asarray(classes)
        if names.ndim != 1 or len(set(names)) < max(len(names), 2):
            raise ValueError(
                f"classes must list two or more labels, each once, but is {classes}."
            )
    if type(criterion) is nn.NLLLoss:
        criterion = nn.CrossEntropyLoss(
            criterion.weight,
            ignore_index=criterion.ignore_index,
            reduction=criterion.reduction,
        )
    kind = (
        LogitClassifier if type(criterion) is nn.CrossEntropyLoss else WrappedClassifier
    )
    return kind(module, criterion=criterion, **options).initialize()


def _from_config(config: Any, criterion: Any, classes: Rows) -> tuple[Any, Rows]:
    """Fill in the loss that transformers would choose, and the model's class names."""
    problem = config.problem_type or ("regression" if config.num_labels == 1 else "")
    if criterion is None:
        criterion = _PROBLEMS.get(problem)
    if classes is None and problem not in _PROBLEMS:
        classes = [config.id2label[i] for i in range(config.num_labels)]
    return criterion, classes


def _as_module(criterion: Any) -> nn.Module:
    if not callable(criterion):
        raise TypeError(
            "criterion must be a loss module, its class or a function of the output "
            f"and the labels, but is {criterion!r}."
        )
    criterion = _FUNCTIONS.get(criterion, criterion)
    if isinstance(criterion, type):
        return criterion()
    if isinstance(criterion, nn.Module):
        return snapshot({"module": criterion})["module"]
    return FunctionLoss(criterion)
