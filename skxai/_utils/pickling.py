"""Pickling for storage and for workers."""

import io
import pickle
from pkgutil import resolve_name
from typing import Any

import cloudpickle
import numpy as np

from .optional import is_instance

#: Raise it when a released format changes. See "The saved format" in the manual.
FORMAT_VERSION = 2
# joblib maps larger arrays into its worker processes, once for all tasks.
_SHARED_BYTES = 2**20


class _PublicClass:
    """Loads as the class of this name in `skxai`, wherever its code has moved."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_name, (f"skxai:{self.name}",)


class Storable:
    """An object whose pickles later releases can open."""

    #: For each format, the attributes that a class gained in it, with the values that
    #: earlier files meant. Those of its base classes are added to them.
    _added_in_format: dict[int, dict[str, Any]] = {}

    def _dump(self) -> dict[str, Any]:
        """Return a state that holds none of skxai's private classes."""
        return dict(vars(self))

    def _migrate(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Turn a state of format `version` into one of the next format."""
        for cls in type(self).__mro__:
            state = vars(cls).get("_added_in_format", {}).get(version + 1, {}) | state
        return state

    def _load(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __getstate__(self) -> dict[str, Any]:
        return self._dump() | {"format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {version}, but this "
                f"skxai reads formats up to {FORMAT_VERSION}. Upgrade skxai."
            )
        for older in range(version, FORMAT_VERSION):
            state = self._migrate(state, older)
        self._load(state)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        cls = type(self)
        is_ours = cls.__module__.startswith("skxai.")
        name = _PublicClass(cls.__name__) if is_ours else cls
        return object.__new__, (name,), self.__getstate__()

    def __copy__(self) -> Any:
        return with_attributes(object.__new__(type(self)), vars(self))


def with_attributes(obj: Any, attributes: dict[str, Any]) -> Any:
    """Set an object's attributes, bypassing its class's hooks, and return it."""
    vars(obj).update(attributes)
    return obj


class _WholePickler(cloudpickle.Pickler):
    """Pickles explainers with their private helpers, and nets with their modules."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Storable) or is_instance(obj, "skorch.NeuralNet"):
            return object.__new__, (type(obj),), vars(obj), None, None, with_attributes
        return super().reducer_override(obj)


class Parcel:
    """Anything, pickled once for all the tasks that need it, without copying arrays."""

    def __init__(self, content: Any) -> None:
        self._arrays: list[Any] = []
        file = io.BytesIO()
        _WholePickler(file, 5, self._set_aside).dump(content)
        self._pickle = np.frombuffer(file.getbuffer(), np.uint8)

    def _set_aside(self, buffer: pickle.PickleBuffer) -> bool:
        is_small = buffer.raw().nbytes <= _SHARED_BYTES
        if not is_small:
            self._arrays.append(np.frombuffer(buffer.raw(), np.uint8))
        return is_small

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in [self._pickle, *self._arrays])

    def open(self) -> Any:
        """Return a copy of the content, whose large arrays may be read-only."""
        return pickle.loads(self._pickle.data, buffers=self._arrays)
