"""What a skorch net's training did, and doing it again."""

import threading
from collections.abc import Mapping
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
    if not net.train_split or not len(net.history):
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
    n_validated = sum(
        batch.get("valid_batch_size", 0) for batch in net.history[-1, "batches"]
    )
    if n_validated != len(first) or not np.array_equal(first.indices, second.indices):
        return None
    mask[first.indices] = False
    return mask


def retrain(net: Estimator, X: Rows, y: Array, seed: int) -> Estimator:
    """Train a quiet copy of `net` from new weights. Frozen layers keep theirs."""
    twin = clone(net)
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
        for part in twin.module.modules() if isinstance(twin.module, nn.Module) else ():
            reset = getattr(
                part, "reset_parameters", getattr(part, "_reset_parameters", None)
            )
            if reset and any(p.requires_grad for p in part.parameters(recurse=False)):
                reset()
        return twin.fit(X, y)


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
