"""Splitting work into blocks that fit in memory, and running them over joblib."""

from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from typing import TypeVar

import numpy as np
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from .rows import n_rows, take
from .typing import Array, Rows

T = TypeVar("T")

# A tile of scores and its temporaries should stay in the processor's cache.
_TILE_CELLS = 2**18
_TILE_BYTES_PER_CELL = 64


def rows_that_fit(row_bytes: float) -> int:
    """Count the rows of this size that fit in scikit-learn's `working_memory`."""
    return max(1, int(get_config()["working_memory"] * 2**20 / max(row_bytes, 1)))


def runs(n: int, size: int) -> list[slice]:
    """Split `n` rows into runs of at most `size`."""
    return [slice(start, min(start + size, n)) for start in range(0, n, max(size, 1))]


def tiles(n_train: int, n_queries: int) -> list[slice]:
    """Split the training rows into runs to score against a block of queries."""
    cells = min(_TILE_CELLS, rows_that_fit(_TILE_BYTES_PER_CELL))
    return runs(n_train, max(1, cells // n_queries))


def map_blocks(
    function: Callable[..., T],
    *parts: Rows,
    size: int,
    n_jobs: int | None = 1,
    progress: str | None = None,
) -> Iterator[T]:
    """Yield `function` of each run of at most `size` rows of `parts`, in order.

    A part may be None. `progress` is the title of a progress bar, or None for no bar.
    """
    n, workers = n_rows(parts[0]), effective_n_jobs(n_jobs)
    blocks = runs(n, min(size, -(-n // workers)))
    tasks = ([None if X is None else take(X, rows) for X in parts] for rows in blocks)
    if workers == 1:
        results = starmap(function, tasks)
    else:
        parallel = Parallel(n_jobs, prefer="threads", return_as="generator")
        results = parallel(delayed(function)(*task) for task in tasks)
    if progress is None:
        return results
    return iter(tqdm(results, desc=progress, total=len(blocks), unit="block"))


def join_blocks(blocks: Iterable[Array], length: int, *, axis: int) -> Array:
    """Concatenate blocks as they come, so that none is held twice."""
    result, start = np.empty(0), 0
    for block in blocks:
        if block.shape[axis] == length:
            result = block
            continue
        if not start:
            shape = (len(block), length) if axis else (length, block.shape[1])
            result = np.empty(shape, block.dtype)
        run = slice(start, start := start + block.shape[axis])
        result[(slice(None), run) if axis else run] = block
    return result
