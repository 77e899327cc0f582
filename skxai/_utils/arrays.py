"""Arithmetic that serves NumPy and torch alike, through the array API."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from .rows import stack
from .sklearn_private import array_api_compat
from .typing import Array, DeviceArray


def namespace(x: DeviceArray) -> Any:
    """Return the array API's functions for `x`. A SciPy matrix gets NumPy's."""
    return array_api_compat.array_namespace(x.data if sparse.issparse(x) else x)


def beside(x: DeviceArray, values: Any, dtype: Any = None) -> DeviceArray:
    """Return `values` in the library of `x` and on its device.

    Floats take its type too, unless `dtype` names another.
    """
    if isinstance(values, np.ndarray):
        values = np.require(values, requirements=["C", "W"])  # as torch needs them
    xp = namespace(x)
    if dtype is None and namespace(values).isdtype(values.dtype, "real floating"):
        dtype = x.dtype
    return array_api_compat.to_device(xp.asarray(values, dtype=dtype), _device(x))


def zeros(x: DeviceArray, *shape: int) -> DeviceArray:
    """Return zeros of the type of `x`, on its device."""
    return namespace(x).zeros(shape, dtype=x.dtype, device=_device(x))


def empty(x: DeviceArray, *shape: int) -> DeviceArray:
    """Return an array of junk of the type of `x`, on its device."""
    return namespace(x).empty(shape, dtype=x.dtype, device=_device(x))


def eye(x: DeviceArray, size: int) -> DeviceArray:
    """Return an identity matrix of the type of `x`, on its device."""
    return namespace(x).eye(size, dtype=x.dtype, device=_device(x))


def widest_float(x: DeviceArray) -> Any:
    """Return double precision, unless the device of `x` has none, as Apple's GPUs."""
    xp = namespace(x)
    return xp.float32 if str(_device(x)).startswith("mps") else xp.float64


def widened(x: DeviceArray) -> DeviceArray:
    """Return `x` in the `widest_float`."""
    return namespace(x).astype(x, widest_float(x), copy=False)


def concat(parts: Sequence[DeviceArray], axis: int = 0) -> DeviceArray:
    """Join arrays or SciPy matrices."""
    if len(parts) == 1 or any(map(sparse.issparse, parts)):
        return stack(parts, axis=axis)
    return namespace(parts[0]).concat(list(parts), axis=axis)


def row_dots(A: DeviceArray, B: DeviceArray) -> DeviceArray:
    """Return the dot product of each row of `A` with the same row of `B`."""
    if sparse.issparse(A):
        return np.asarray(A.multiply(B).sum(axis=1)).ravel()
    return (A * B).sum(axis=1)


def to_host(x: DeviceArray) -> Array:
    """Return `x` as a NumPy array. All that leaves a device goes through here."""
    return x if isinstance(x, np.ndarray) else x.detach().cpu().numpy()


def _device(x: DeviceArray) -> Any:
    return "cpu" if sparse.issparse(x) else array_api_compat.device(x)
