"""Batches of a net's rows, the same ones on every call."""

import inspect
import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import narwhals as nw
import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader, Dataset, default_collate

from ..._utils.blocks import runs
from ..._utils.rows import LABEL_KEYS, is_dataset, n_rows, take
from ..._utils.typing import Estimator, Rows
from ..copying import replaced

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

    def __init__(self, net: Estimator, dataset: Rows, labels: Any = None) -> None:
        self.dataset, self._labels = dataset, labels
        self._arity = getattr(net, "arity", (1, 1))
        config = getattr(net.module_, "config", None)
        self._padding = getattr(config, "pad_token_id", None) or 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        if isinstance(item := self.dataset[index], Mapping):
            item = {key: _from_list(value) for key, value in item.items()}
        elif isinstance(item, list | tuple) and (n := self._n_inputs(item)) > 1:
            item = list(item[:n]), *item[n:]
        fields, label = _split(item)
        if self._labels is not None:
            label = self._labels[index]
        return fields, np.nan if label is None else label

    def _n_inputs(self, item: Any) -> int:
        """Count a tuple's leading entries that are arguments of the module."""
        (least, most), shapes = self._arity, [getattr(x, "shape", ()) for x in item]
        if not shapes[0]:
            return 1
        # An optional one, such as a mask, is told from a label by its shape.
        n_alike = len(list(takewhile(lambda shape: shape == shapes[0], shapes)))
        return min(max(least, n_alike), most, len(item))

    def collate(self, items: list[tuple[Any, Any]]) -> Any:
        """Stack items. Tokens that come with an attention mask are padded."""
        first = items[0][0]
        if isinstance(first, dict) and first.keys() >= {"input_ids", "attention_mask"}:
            length = max(len(fields["input_ids"]) for fields, _ in items)
            items = [(self._padded(fields, length), y) for fields, y in items]
        return default_collate(items)

    def _padded(self, fields: dict[str, Any], length: int) -> dict[str, Any]:
        own = len(fields["input_ids"])
        return fields | {
            name: pad(
                to_tensor(field),
                (0, length - own),
                value=self._padding * (name == "input_ids"),
            )
            for name, field in fields.items()
            if getattr(field, "shape", None) == (own,)
        }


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


def from_frame(module: nn.Module, frame: Rows) -> Rows:
    """Split a frame into keyword arguments, as skorch does, if they would fit."""
    frame = nw.from_native(frame)
    try:
        inspect.signature(module.forward).bind(**dict.fromkeys(frame.columns))
    except (TypeError, ValueError):  # a scripted module has no signature
        return np.array(frame.to_numpy())  # as torch warns of read-only arrays
    return {name: np.array(frame[name].to_numpy()[:, None]) for name in frame.columns}


def has_loader(net: Estimator, inputs: Rows) -> bool:
    """Tell whether batches must come through the net's Dataset and DataLoader."""
    return (
        is_dataset(inputs)
        or isinstance(inputs, list)
        or "collate_fn" in net.get_params_for("iterator_valid")
        or getattr(net.dataset, "__module__", None) != "skorch.dataset"
    )


def with_training_collation(net: Estimator) -> Estimator | None:
    """Return a net that predicts through the `collate_fn` that only its training has.

    That is a last resort, since such a function may also mix the rows.
    """
    train, valid = (
        net.get_params_for(f"iterator_{part}").get("collate_fn")
        for part in ("train", "valid")
    )
    if valid or not train:
        return None
    return replaced(net, iterator_valid__collate_fn=train)


def as_dataset(net: Estimator, inputs: Rows, labels: Any = None) -> Rows:
    """Return rows as a torch Dataset whose items the net's loader can collate."""
    is_items = isinstance(inputs, list) and isinstance(inputs[0], Mapping)
    dataset = inputs if is_dataset(inputs) or is_items else net.get_dataset(inputs)
    is_own = "collate_fn" in net.get_params_for("iterator_valid")
    is_own |= net.iterator_valid is not DataLoader
    return dataset if is_own else Pairs(net, dataset, labels)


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
        for name in options.keys() & {"sampler", "batch_sampler"}:
            del options[name]
        if isinstance(dataset := as_dataset(net, inputs), Pairs):
            options.setdefault("collate_fn", dataset.collate)
        loader = net.iterator_valid(Repeatable(dataset), **options)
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
