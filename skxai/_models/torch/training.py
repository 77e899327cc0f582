"""What a skorch net's training did, and doing it again."""

import threading
from collections.abc import Mapping
from inspect import signature
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from skorch import callbacks
from skorch.dataset import Dataset
from torch import nn
from torch.utils.data import Subset

from ..._utils.randomness import kept_random_state
from ..._utils.typing import Array, Estimator, Rows
from ..copying import snapshot
from .modules import named_parameters

# A copy that kept these would overwrite the user's files, or write to their logs.
_FILE_CALLBACKS = (
    callbacks.Checkpoint,
    callbacks.TrainEndCheckpoint,
    callbacks.LoadInitState,
)
# torch has one generator for all threads.
_SEED_LOCK = threading.Lock()


def trained_rows(net: Estimator, y: Array) -> Array | None:
    """Return a mask without the rows that `train_split` held out, if known."""
    mask = np.ones(len(y), dtype=bool)
    if not net.train_split or not _was_trained_by_skorch(net):
        return mask
    with kept_random_state():
        first, second = (
            net.train_split(Dataset(np.arange(len(y)), y), y)[1] for _ in range(2)
        )
    if (
        not isinstance(first, Subset)
        or not isinstance(first.dataset, Dataset)
        or len(first.dataset) != len(y)
    ):
        return mask  # a separate validation set
    n_validated = len(first)
    if len(net.history):
        batches = net.history[-1, "batches"]
        n_validated = sum(batch.get("valid_batch_size", 0) for batch in batches)
    if n_validated != len(first) or not np.array_equal(first.indices, second.indices):
        return None
    mask[first.indices] = False
    return mask


def _was_trained_by_skorch(net: Estimator) -> bool:
    """Tell weights that `load_params` restored from those trained outside skorch.

    Neither need come with a history.
    """
    if len(net.history) or net.optimizer_.state:
        return True
    if isinstance(net.module, nn.Module):
        # Whoever set up a split meant it for training.
        default = signature(type(net).__init__).parameters.get("train_split")
        settings = getattr(getattr(default, "default", None), "__dict__", None)
        return settings not in (None, getattr(net.train_split, "__dict__", {}))
    with _SEED_LOCK, torch.random.fork_rng():
        fresh = (
            clone(net).set_params(verbose=0).initialize()
        )  # a class may load weights
    pairs = zip(*(named_parameters(n).values() for n in (net, fresh)), strict=False)
    return not all(p.shape == q.shape and p.equal(q.to(p)) for p, q in pairs)


def weight_decay(net: Estimator) -> dict[int, float]:
    """Return by id each parameter's weight decay, where that is an L2 penalty's."""
    optimizers = [v for v in vars(net).values() if isinstance(v, torch.optim.Optimizer)]
    # Decoupled decay, as in AdamW, is the gradient of no penalty.
    return {
        id(p): group.get("weight_decay", 0)
        for optimizer in optimizers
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
            if sum(size > 1 for size in p.shape) > 1:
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
