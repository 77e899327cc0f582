"""Between batches, tensors and arrays."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.utils.rnn import PackedSequence

from ..._utils.arrays import to_host
from ..._utils.typing import Array


class Batch(NamedTuple):
    """Some rows, ready for a module."""

    #: A tensor, or a dict or list of them: what the module's `forward` takes.
    fields: Any
    size: int


def map_fields(function: Callable[[str, Any], Any], fields: Any, key: str = "X") -> Any:
    """Apply ``function(name, value)`` to each array or tensor in a batch."""
    if isinstance(fields, Mapping):
        return {
            name: map_fields(function, fields[name], name) for name in sorted(fields)
        }
    if isinstance(fields, PackedSequence):
        return fields._replace(data=function(key, fields.data))
    if isinstance(fields, list | tuple):
        return [map_fields(function, x, f"{key}[{i}]") for i, x in enumerate(fields)]
    return function(key, fields) if hasattr(fields, "shape") else fields


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to the tensors in any nesting, and keep its types."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, MutableMapping):
        twin = copy(value)
        for key, item in value.items():
            twin[key] = map_tensors(function, item)
        return twin
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in any nesting."""
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def swapped(value: Any, old: Iterable[Tensor], new: Iterable[Tensor]) -> Any:
    """Return a nesting with some of its tensors replaced."""
    swaps = dict(zip(map(id, old), new, strict=True))
    return map_tensors(lambda tensor: swaps.get(id(tensor), tensor), value)


def main_tensor(output: Any) -> Tensor:
    """Return the logits, or else the first tensor, of a module's output."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    return tensors_in(output)[0]


def nodes_behind(tensors: Iterable[Tensor]) -> set[Node]:
    """Return the autograd nodes that some tensors depend on."""
    waiting = [tensor.grad_fn for tensor in tensors]
    found: set[Node] = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting.extend(before for before, _ in node.next_functions)
    return found


def leaves_behind(tensors: Iterable[Tensor]) -> set[int]:
    """Return the ids of the parameters, and other leaves, that tensors depend on."""
    tensors = list(tensors)
    nodes = nodes_behind(tensors)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    return set(map(id, [*tensors, *leaves]))


def as_real(tensor: Tensor) -> Tensor:
    """Return a complex tensor's two parts along a new last axis."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def to_numpy(tensor: Tensor) -> Array:
    """Return a tensor's values on the host, in single precision at least."""
    return to_host(tensor.to(torch.promote_types(tensor.dtype, torch.float32)))
