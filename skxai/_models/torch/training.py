"""A skorch net's optimizer and checkpoints, and training it again."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from sklearn.base import clone
from skorch import callbacks
from torch import nn

from ..._utils.typing import Array, Estimator, Rows
from ..copying import snapshot
from .modules import named_parameters
from .splits import has_record

# A copy that kept these would overwrite the user's files, or write to their logs.
_FILE_CALLBACKS = (
    callbacks.Checkpoint,
    callbacks.TrainEndCheckpoint,
    callbacks.LoadInitState,
)
# torch has one generator for all threads.
_SEED_LOCK = threading.Lock()


def _optimizers(net: Estimator) -> list[torch.optim.Optimizer]:
    return [v for v in vars(net).values() if isinstance(v, torch.optim.Optimizer)]


def freeze_unoptimised(net: Estimator) -> None:
    """Freeze the parameters that a trained net gave to none of its optimizers."""
    groups = (group for each in _optimizers(net) for group in each.param_groups)
    updated = {id(p) for group in groups for p in group["params"]}
    parameters = named_parameters(net).values()
    if has_record(net) and any(id(p) in updated for p in parameters):
        for parameter in (p for p in parameters if id(p) not in updated):
            parameter.requires_grad_(False)


def weight_decay(net: Estimator) -> dict[int, float]:
    """Return by id each parameter's weight decay, where that is an L2 penalty's."""
    # Decoupled decay, as in AdamW, is the gradient of no penalty.
    return {
        id(p): group.get("weight_decay", 0)
        for optimizer in _optimizers(net)
        if not isinstance(optimizer, torch.optim.AdamW)
        for group in optimizer.param_groups
        if not group.get("decoupled_weight_decay")
        for p in group["params"]
    }


def retrain(net: Estimator, X: Rows, y: Array, seed: int) -> Estimator:
    """Train a quiet copy of `net` from new weights. Frozen layers keep theirs."""
    if not net.max_epochs:
        raise ValueError(
            "The net has max_epochs=0, as skxai.wrap leaves it, so it cannot be "
            "trained again. Give it the max_epochs, optimizer and lr that trained it."
        )
    if net.get_params_for("iterator_train").keys() & {"sampler", "batch_sampler"}:
        raise ValueError(
            "The net's sampler draws from the whole training set, so the net cannot "
            "be trained on a part of it. Weigh the classes in the criterion instead."
        )
    twin = clone(snapshot(net))
    listed = twin.callbacks if isinstance(twin.callbacks, list | tuple) else []
    twin.verbose = 0
    twin.callbacks = (
        [
            entry
            for entry in listed
            if _is_quiet(entry[1] if isinstance(entry, tuple) else entry)
        ]
        if listed
        else twin.callbacks
    )
    with _SEED_LOCK, torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(seed)
        for name, value in twin.get_params(deep=False).items():
            if isinstance(value, nn.Module) and name != "criterion":
                _reinitialise(value)
        return twin.fit(X, y)


@torch.no_grad()
def _reinitialise(module: nn.Module) -> None:
    """Give the trainable parameters new values, and leave the frozen ones."""
    old = {name: p.clone() for name, p in module.named_parameters()}
    for part in module.modules():
        reset = getattr(
            part, "reset_parameters", getattr(part, "_reset_parameters", None)
        )
        if reset and any(p.requires_grad for p in part.parameters(recurse=False)):
            reset()
    for name, p in module.named_parameters():
        if not p.requires_grad:
            p.copy_(old[name])
        elif p.equal(old[name]):  # no module resets it, so follow torch's conventions
            if p.is_complex() or sum(size > 1 for size in p.shape) > 1:
                p.normal_(0, min(p.std().item(), p.shape[-1] ** -0.5))
            elif p.mean() > 0.5 and p.min() > 0:  # a gain
                p.fill_(1)
            else:
                p.normal_(0, 0.02)


def _is_quiet(callback: Any) -> bool:
    cls = callback if isinstance(callback, type) else type(callback)
    is_logger = any(
        base.__module__ == callbacks.logging.__name__ for base in cls.__mro__
    )
    return not (is_logger or issubclass(cls, _FILE_CALLBACKS))


def recorded_checkpoints(net: Estimator) -> list[Any]:
    """Return what the net's `RecordCheckpoints` callback kept, if it has one."""
    return [
        entry
        for _, callback in net.callbacks_
        for entry in getattr(callback, "checkpoints_", [])
    ]


def read_checkpoint(entry: Any) -> tuple[dict[str, Any], float]:
    """Return a copy of a checkpoint's weights, and its learning rate."""
    state, rate = entry if isinstance(entry, tuple | list) else (entry, 1.0)
    if not isinstance(state, Mapping):
        state = torch.load(state, map_location="cpu", weights_only=True)
    return {key: value.to("cpu", copy=True) for key, value in state.items()}, rate
