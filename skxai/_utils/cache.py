"""Remembering what a model gave, in the user's `memory`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import joblib
from sklearn.utils.validation import check_memory

from .version import __version__

T = TypeVar("T")


def key_of(*data: Any) -> str:
    """Hash some data."""
    return joblib.hash(data, "sha1", coerce_mmap=True)


def cached(memory: Any, function: Callable[[], T], *key: Any) -> T:
    """Call `function`, unless `memory` holds a result for the same `key`."""
    if memory is None:
        return function()
    memory = check_memory(str(memory) if isinstance(memory, Path) else memory)
    return memory.cache(_call, ignore=["function"])(function, key_of(__version__, *key))


def _call(function: Callable[[], T], key: str) -> T:
    return function()
