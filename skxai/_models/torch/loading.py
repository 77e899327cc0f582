"""Batches of a net's rows, the same ones on every call."""

import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..._utils.blocks import runs
from ..._utils.rows import LABEL_KEYS, is_dataset, n_rows, take
from ..._utils.typing import Estimator, Rows

#: Guards the global generators, and the hooks of modules, which threads share.
LOCK = threading.RLock()
_GENERATORS = (
    np.random.Generator | np.random.RandomState | random.Random | torch.Generator
)


@contextmanager
def fixed_randomness(*own: Any) -> Iterator[None]:
    """Make the global generators, and some others, draw the same numbers every time."""
    generators = [torch.default_generator, np.random, random, *own]
    with LOCK:
        states = [_swap_state(generator, None) for generator in generators]
        try:
            yield
        finally:
            for generator, state in reversed([*zip(generators, states, strict=True)]):
                _swap_state(generator, state)


def _swap_state(generator: Any, state: Any) -> Any:
    """Set a generator's state, or seed it if that is None. Return the old state."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        old, bits.state = bits.state, state or type(bits)(0).state
        return old
    get, put = (
        getattr(generator, f"{verb}_state", None) or getattr(generator, f"{verb}state")
        for verb in ("get", "set")
    )
    old = get()
    if state is not None:
        put(state)
    else:
        getattr(generator, "manual_seed", generator.seed)(0)
    return old


def _generators_in(value: Any, depth: int = 8) -> Iterator[Any]:
    """Find the generators that a Dataset or its transforms keep for themselves."""
    if isinstance(value, _GENERATORS):
        yield value
    elif depth and isinstance(value, list | tuple) and len(value) <= 32:
        for item in value:
            yield from _generators_in(item, depth - 1)
    elif (
        depth and (callable(value) or is_dataset(value)) and not isinstance(value, type)
    ):
        for item in getattr(value, "__dict__", {}).values():
            yield from _generators_in(item, depth - 1)


class Repeatable(Dataset[Any]):
    """A Dataset whose random augmentation is the same for every row and call."""

    def __init__(self, dataset: Rows) -> None:
        self.dataset, self._own = dataset, list(_generators_in(dataset))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        with fixed_randomness(*self._own):
            return self.dataset[index]


class Pairs(Dataset[Any]):
    """A Dataset of inputs and labels, from items that may be dicts or have no label."""

    def __init__(self, dataset: Rows, labels: Any = None) -> None:
        self.dataset, self._labels = dataset, labels

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        if isinstance(item := self.dataset[index], Mapping):
            item = {key: _from_list(value) for key, value in item.items()}
        fields, label = _split(item)
        if self._labels is not None:
            label = self._labels[index]
        return fields, np.nan if label is None else label


def _from_list(value: Any) -> Any:
    """Make a list of numbers a tensor, as torch's collation would transpose it."""
    is_numbers = isinstance(value, list) and np.asarray(value).dtype.kind in "biuf"
    return torch.tensor(value) if is_numbers else value


def _split(item: Any) -> tuple[Any, Any]:
    """Return the inputs and the labels of an item or a batch."""
    if isinstance(item, Mapping):
        label = next((item[key] for key in LABEL_KEYS if key in item), None)
        return {k: v for k, v in item.items() if k not in LABEL_KEYS}, label
    if isinstance(item, list | tuple):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def has_loader(net: Estimator, inputs: Rows) -> bool:
    """Tell whether batches must come through the net's Dataset and DataLoader."""
    return (
        is_dataset(inputs)
        or isinstance(inputs, list)
        or "collate_fn" in net.get_params_for("iterator_valid")
        or getattr(net.dataset, "__module__", None) != "skorch.dataset"
    )


def as_dataset(net: Estimator, inputs: Rows, labels: Any = None) -> Rows:
    """Return rows as a torch Dataset whose items the net's loader can collate."""
    is_items = isinstance(inputs, list) and isinstance(inputs[0], Mapping)
    dataset = inputs if is_dataset(inputs) or is_items else net.get_dataset(inputs)
    is_own = "collate_fn" in net.get_params_for("iterator_valid")
    is_own |= net.iterator_valid is not DataLoader
    return dataset if is_own else Pairs(dataset, labels)


def load(net: Estimator, inputs: Rows, size: int) -> Iterator[tuple[Any, Any, int]]:
    """Yield the fields, any labels and the size of each batch, in order."""
    blocks = runs(n_rows(inputs), size)
    if has_loader(net, inputs):
        options = net.get_params_for("iterator_valid") | {
            "batch_size": size,
            "shuffle": False,
            "drop_last": False,
            "generator": torch.Generator(),  # or the loader advances the global one
        }
        loader = net.iterator_valid(Repeatable(as_dataset(net, inputs)), **options)
        pairs = map(_split, loader)
    else:
        pairs = ((take(inputs, rows), None) for rows in blocks)  # type: ignore[assignment]
    for rows, (fields, labels) in zip(blocks, pairs, strict=True):
        yield fields, labels, rows.stop - rows.start


def to_tensor(field: Any) -> Tensor:
    """Return a copy of an array, as a module may write to its input."""
    if isinstance(field, Tensor):
        return field.detach().clone()
    array = field.toarray() if sparse.issparse(field) else field
    return torch.from_numpy(np.array(array, order="C"))
