"""Between batches, tensors and arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._utils.typing import Array

#: A tensor, or a dict or list of them: what a module's `forward` takes.
Batch = Any


def map_fields(
    function: Callable[[str, Any], Any], batch: Batch, key: str = "X"
) -> Any:
    """Apply ``function(name, tensor)`` to each tensor of a batch."""
    if isinstance(batch, Mapping):
        return {name: map_fields(function, batch[name], name) for name in sorted(batch)}
    if isinstance(batch, list | tuple):
        return [map_fields(function, x, f"{key}[{i}]") for i, x in enumerate(batch)]
    return function(key, batch)


def first_tensor(output: Any) -> Tensor:
    """Return the main tensor of a module's output, which may come with others."""
    while not isinstance(output, Tensor):
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output


def to_numpy(tensor: Tensor) -> Array:
    """Return a tensor's values on the CPU, in single precision at least."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", dtype).numpy()


def matmul(A: Array, B: Array) -> Array:
    """Multiply arrays on torch's threads.

    NumPy's threads spin for a while after each product, as torch's do. Where the two
    take turns they starve each other, and run at half the speed of a single thread.
    """
    dtype = np.result_type(A, B)
    a, b = (torch.from_numpy(np.require(x, dtype, "W")) for x in (A, B))
    return (a @ b).numpy()
