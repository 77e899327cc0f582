"""Which rows a skorch net's `train_split` kept out of training.

`load_params` leaves no mark on a net. So a module instance under the default split,
with no history, may have been trained under that split, or outside skorch on every
row. The second is assumed, unless the weights speak against it.
"""

from inspect import signature
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from sklearn.base import clone
from skorch.dataset import Dataset, ValidSplit
from torch import nn
from torch.utils.data import Subset

from ..._utils.randomness import kept_random_state
from ..._utils.typing import Array, Estimator
from .loading import LOCK
from .modules import named_parameters

# Initialising and loading write to a parameter a few times, and training many more.
_MAX_WRITES = 6


def trained_rows(net: Estimator, y: Array) -> Array | None:
    """Return a mask without the rows that `train_split` held out, if known."""
    if not net.train_split or is_ambiguous(net) or _is_as_built(net):
        return np.ones(len(y), dtype=bool)
    return split_rows(net, y)


def split_rows(net: Estimator, y: Array) -> Array | None:
    """Return a mask of the rows that `train_split` trains on, if it is repeatable."""
    mask = np.ones(len(y), dtype=bool)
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


def _has_record(net: Estimator) -> bool:
    return bool(len(net.history) or net.optimizer_.state)


def _is_as_built(net: Estimator) -> bool:
    """Tell whether a module class loads these weights itself, as a pretrained one."""
    if _has_record(net) or isinstance(net.module, nn.Module):
        return False
    with LOCK, torch.random.fork_rng():
        fresh = clone(net).set_params(verbose=0).initialize()
    pairs = zip(*(named_parameters(n).values() for n in (net, fresh)), strict=False)
    return all(p.shape == q.shape and p.equal(q.to(p)) for p, q in pairs)


def _default_split(net: Estimator) -> Any:
    """Return the `train_split` of skorch's own class, which subclasses pass on."""
    owners = (cls for cls in type(net).__mro__ if cls.__module__.startswith("skorch."))
    found = (signature(cls).parameters.get("train_split") for cls in owners)
    return next(filter(None, found)).default


def is_ambiguous(net: Estimator) -> bool:
    """Tell whether nothing in an initialised net says if its split was used."""
    return (
        isinstance(net.module, nn.Module)
        and type(net.train_split) is ValidSplit
        and vars(net.train_split) == vars(_default_split(net))
        and not _has_record(net)
    )


def _ways_on(net: Estimator) -> str:
    folds = "StratifiedKFold" if net.train_split.stratified else "KFold"
    return (
        "If skorch trained the weights, load f_history too, or state the split: "
        f"net.set_params(train_split=ValidSplit({folds}(5))). If every row trained "
        "them, use net.set_params(train_split=None), or skxai.wrap(module)."
    )


def check_restored(net: Estimator) -> None:
    """Refuse an ambiguous net whose weights came from a state dict.

    torch counts the writes to a tensor, and a layer's constructor makes one. Copies
    lose the count, so `net` must be the user's own.
    """
    if not (net.initialized_ and is_ambiguous(net)):
        return
    writes = [
        p._version + (not hasattr(layer, "reset_parameters"))
        for layer in net.module_.modules()
        for p in layer.parameters(recurse=False)
        if not p.is_inference()
    ]
    if writes and min(writes) > 1 and max(writes) <= _MAX_WRITES:
        raise ValueError(
            "The net's weights were loaded without a history, so it is unknown whether "
            f"its default train_split held out a fifth of the rows. {_ways_on(net)}"
        )


def doubt_from_misfits(net: Estimator, held_out: Array, trained: Array) -> str:
    """Word a doubt if the rows that the split would hold out have larger errors."""
    if not mannwhitneyu(held_out, trained, alternative="greater").pvalue < 1e-3:
        return ""
    return (
        "The net has no history, so every row is scored as if it was trained on. But "
        f"it fits worse those that its train_split holds out. {_ways_on(net)}"
    )
