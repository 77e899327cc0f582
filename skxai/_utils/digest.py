"""Hashing a model by its content and its code, so that a copy has the same hash.

A pickle would not do. It names an imported function without its code, tells equal
values apart by whether they are one object, and holds addresses and padding.
"""

import copyreg
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .optional import is_instance

_ATOMS = (str, bytes, int, float, complex, np.generic, np.dtype, type(None))
_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"))


def digest(model: Any) -> str:
    """Hash a model, and whatever of the user's own code and globals it runs on."""
    hasher, stack = hashlib.sha256(), [model]
    seen: dict[int, tuple[int, Any]] = {}  # which also keeps each id in use
    while stack:
        if isinstance(obj := stack.pop(), _ATOMS):
            hasher.update(repr(obj).encode(errors="backslashreplace") + b",")
        elif isinstance(obj, memoryview):
            hasher.update(obj)
        elif id(obj) in seen:
            hasher.update(b"@%d" % seen[id(obj)][0])
        else:
            if not isinstance(obj, tuple | np.ndarray):
                seen[id(obj)] = len(seen), obj
            parts = _parts(obj)
            stack += [*parts, len(parts), type(obj).__name__]
    return hasher.hexdigest()


def _parts(obj: Any) -> list[Any]:
    """List the values that make up `obj`."""
    if type(obj) in (list, tuple):
        return list(obj)
    if isinstance(obj, dict):
        return [*obj, *obj.values()]
    if isinstance(obj, set | frozenset):
        return sorted(obj, key=repr)
    if isinstance(obj, np.ndarray):
        return _array_parts(obj)
    if is_instance(obj, "torch.Tensor"):
        values = obj.detach().cpu().to_dense()
        return [str(obj.dtype), obj.requires_grad, values.double().numpy()]
    if is_instance(obj, "torch.nn.Module"):  # an explainer puts its copy in eval mode
        return [type(obj), vars(obj) | {"training": False}]
    if is_instance(obj, "skorch.NeuralNet"):  # which would pickle its module
        return [type(obj), vars(obj)]
    if isinstance(
        obj, type | FunctionType | BuiltinFunctionType | ModuleType | CodeType
    ):
        return _code_parts(obj)
    if isinstance(obj, MethodType):
        return [obj.__self__, obj.__func__]
    if isinstance(obj, property | staticmethod | classmethod):
        return [getattr(obj, "fget", None) or getattr(obj, "__func__", None)]
    try:
        reducer: Any = copyreg.dispatch_table.get(type(obj))
        reduced = reducer(obj) if reducer else obj.__reduce_ex__(4)
    except Exception:  # a lock, a file or a connection, which holds no model
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _array_parts(array: np.ndarray[Any, Any]) -> list[Any]:
    if array.dtype.names:
        return [array[name] for name in array.dtype.names]
    if array.dtype.hasobject:
        return [array.shape, *array.ravel().tolist()]
    values = np.ascontiguousarray(array).ravel().view(np.uint8)
    return [array.shape, array.dtype, values.data]


def _code_parts(obj: Any) -> list[Any]:
    """Name a library's code, and list what the user's own code is made of."""
    if isinstance(obj, CodeType):
        return [obj.co_code, obj.co_consts, obj.co_names]
    module = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
    name = [module, getattr(obj, "__qualname__", "")]
    if isinstance(obj, FunctionType):
        for cell in obj.__closure__ or ():
            with suppress(ValueError):  # it is empty
                name.append(cell.cell_contents)
    if isinstance(obj, BuiltinFunctionType):
        return [*name, obj.__self__]
    if isinstance(obj, ModuleType) or not _is_users(module):
        return name
    if isinstance(obj, type):
        hidden = "_abc_", "__slotnames__"  # caches
        own = {k: v for k, v in vars(obj).items() if not k.startswith(hidden)}
        return [*name, obj.__bases__, own]
    names = sorted(set(_names(obj.__code__)))
    used = _read(obj.__globals__, names, set())
    return [*name, obj.__code__, obj.__defaults__, obj.__kwdefaults__, *used]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _read(scope: dict[str, Any], names: list[str], opened: set[str]) -> Iterator[Any]:
    """Yield the globals of these names, and those of the user's modules among them."""
    for value in (scope[name] for name in names if name in scope):
        yield value
        is_module = isinstance(value, ModuleType) and _is_users(value.__name__)
        if is_module and value.__name__ not in opened:
            yield from _read(vars(value), names, opened | {value.__name__})


def _is_users(module: str | None) -> bool:
    """Tell whether a module is one that the user may edit, not an installed one."""
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    if path is None:
        return module == "__main__" or module not in sys.modules
    is_installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    return not (is_installed or path.startswith(_LIBRARIES))
