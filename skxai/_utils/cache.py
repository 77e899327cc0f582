"""Remembering what a model gave, in the user's `memory`."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import cloudpickle
import joblib
from sklearn.utils.validation import check_memory

from .optional import is_instance

T = TypeVar("T")


class _ContentPickler(cloudpickle.Pickler):
    """Pickles a notebook's functions by their code, and tensors by their values."""

    def reducer_override(self, obj: Any) -> Any:
        if is_instance(obj, "torch.Tensor"):  # torch would write its address
            return str, ((joblib.hash(obj.detach().cpu().double().numpy()), obj.dtype),)
        return super().reducer_override(obj)


def digest(obj: Any) -> str:
    """Hash a model by its content."""
    hasher = hashlib.sha256()
    _ContentPickler(SimpleNamespace(write=hasher.update)).dump(obj)
    return hasher.hexdigest()


def cached(memory: Any, function: Callable[[], T], *key: Any) -> T:
    """Call `function`, unless `memory` holds a result for the same `key`."""
    if memory is None:
        return function()
    memory = check_memory(str(memory) if isinstance(memory, Path) else memory)
    return memory.cache(_call, ignore=["function"])(function, joblib.hash(key))


def _call(function: Callable[[], T], key: str) -> T:
    return function()
