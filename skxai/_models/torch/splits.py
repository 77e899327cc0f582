"""Which rows a skorch net's `train_split` and sampler trained it on.

`load_params` leaves no mark on a net. So a module instance under the default split,
with no history, may have been trained under that split, or outside skorch on every
row. The second is assumed, unless the weights speak against it.
"""

from inspect import signature
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from sklearn.base import clone
from skorch.dataset import Dataset, ValidSplit
from torch import nn
from torch.utils.data import Subset, WeightedRandomSampler

from ..._utils.randomness import kept_random_state
from ..._utils.rows import spaced, take
from ..._utils.typing import Array, Estimator
from ..links import misfits
from ..training import Training
from .loading import LOCK, fixed_randomness
from .modules import named_parameters

if TYPE_CHECKING:
    from .net import NetModel

_MISFIT_ROWS = 256
# Initialising and loading write to a parameter a few times, and training many more.
_MAX_WRITES = 6
# A sampler of the user's is averaged over so many epochs, or draws.
_MAX_EPOCHS, _MAX_DRAWS = 400, 10**6


def trained_rows(net: Estimator, y: Array) -> Array | None:
    """Return how often an epoch draws each row on average, if that is known."""
    is_split = net.train_split and not (is_ambiguous(net) or _is_as_built(net))
    rows = split_rows(net, y) if is_split else np.arange(len(y))
    draws = None if rows is None else _draws(net, len(rows))
    return None if rows is None or draws is None else np.bincount(rows, draws, len(y))


def split_rows(net: Estimator, y: Array) -> Array | None:
    """Return the rows that `train_split` trains on, in order, if it is repeatable."""
    dataset = Dataset(np.arange(len(y)), y)
    try:
        with kept_random_state():
            (first, valid), (second, _) = (net.train_split(dataset, y) for _ in "12")
    except (TypeError, ValueError):  # it needs more than `fit` has, such as groups
        return None
    if not (isinstance(first, Subset) and first.dataset is dataset):
        return np.arange(len(y))  # a separate validation set
    if len(net.history) and valid is not None:
        batches = net.history[-1, "batches"]
        if sum(batch.get("valid_batch_size", 0) for batch in batches) != len(valid):
            return None
    is_repeated = np.array_equal(first.indices, second.indices)
    return np.asarray(first.indices) if is_repeated else None


def _draws(net: Estimator, n: int) -> Array | None:
    """Return how often the training loader draws each of its `n` rows in an epoch."""
    options = net.get_params_for("iterator_train")
    sampler = options.get("sampler", options.get("batch_sampler"))
    if sampler is None:
        size = options.get("batch_size", net.batch_size)
        is_cut = options.get("drop_last") and not options.get("shuffle") and size > 0
        return (np.arange(n) < n - n % size).astype(float) if is_cut else np.ones(n)
    if isinstance(sampler, WeightedRandomSampler) and sampler.replacement:
        weights = sampler.weights.numpy()
        return weights * len(sampler) / weights.sum() if len(weights) == n else None
    epochs: list[Array] = []
    with fixed_randomness(*filter(None, [getattr(sampler, "generator", None)])):
        while len(epochs) < max(2, min(_MAX_EPOCHS, _MAX_DRAWS // n)):
            drawn = np.hstack(list(sampler))
            if drawn.max() >= n:
                return None
            epochs.append(np.bincount(drawn, minlength=n))
            if len(epochs) == 2 and np.array_equal(epochs[0], epochs[1]):
                break
    return np.mean(epochs, axis=0)


def has_record(net: Estimator) -> bool:
    """Tell whether a net shows that skorch trained it."""
    return bool(len(net.history) or net.optimizer_.state)


def _is_as_built(net: Estimator) -> bool:
    """Tell whether a module class loads these weights itself, as a pretrained one."""
    if has_record(net) or isinstance(net.module, nn.Module):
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
        and not has_record(net)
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


def split_doubt(model: "NetModel", training: Training) -> str:
    """Word a doubt if an ambiguous net fits worse the rows that it would hold out."""
    if not is_ambiguous(net := model.estimator):
        return ""
    if (trained := split_rows(net, model.as_trained(training.labels))) is None:
        return ""
    groups = []
    for rows in np.delete(np.arange(len(training.targets)), trained), trained:
        rows = rows[spaced(len(rows), _MISFIT_ROWS)]
        outputs = model.logits(take(training.inputs, rows))
        groups.append(misfits(outputs, training.targets[rows]))
    if not mannwhitneyu(*groups, alternative="greater").pvalue < 1e-3:
        return ""
    return (
        "The net has no history, so every row is scored as if it was trained on. But "
        f"it fits worse those that its train_split holds out. {_ways_on(net)}"
    )
