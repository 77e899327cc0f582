"""Which of a table's columns matter most, to choose the few that a result shows."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from .._utils.blocks import runs
from .._utils.rows import is_frame, n_rows, take
from .._utils.tables import column_names, gather
from .._utils.typing import Array, Rows

_SAMPLES, _MIN_ROWS, _MAX_ROWS = 8192, 8, 256
_MAX_COLUMNS = 2000
_CELLS_AT_ONCE = 2**21


def permutation_importance(function: Callable[[Rows], Array], X: Rows) -> Array:
    """Return how far the outputs move when a column is taken from other rows.

    `function` maps rows like those of `X` to shape (rows, outputs).
    """
    n_columns = X.shape[1]
    n = int(np.clip(_SAMPLES // n_columns, _MIN_ROWS, _MAX_ROWS))
    table = take(X, np.random.default_rng(0).integers(n_rows(X), size=2 * n))
    every, own = np.arange(n_columns), np.arange(n)
    before, changes = function(take(table, own)), []
    for run in runs(n_columns, _CELLS_AT_ONCE // (n * n_columns)):
        sources = own + n * (every[:, None] == every[run])[..., None]
        after = function(gather(table, sources.reshape(n_columns, -1)))
        changes.append(abs(after.reshape(-1, *before.shape) - before).mean(axis=(1, 2)))
    return np.concatenate(changes)


class RankedColumns:
    """The names of a table's columns, by `permutation_importance`, or none.

    Most results are never shown, so the model is not asked until the names are read.
    They are saved as a plain list, without the model or the table.
    """

    def __init__(self, function: Callable[[Rows], Array], X: Rows) -> None:
        self._function, self._table = function, X

    @cached_property
    def _names(self) -> list[str]:
        X = self._table
        is_table = is_frame(X) or (isinstance(X, np.ndarray) and X.ndim == 2)
        if not (is_table and 1 < X.shape[1] <= _MAX_COLUMNS):
            return []
        try:
            importance = permutation_importance(self._function, X)
        except (
            Exception
        ):  # a model may refuse mixed rows, such as an end before a start
            return []
        names = column_names(X)
        return [str(names[j]) for j in np.argsort(-importance, kind="stable")]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._names,)
