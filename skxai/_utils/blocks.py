"""Splitting work into blocks that fit in memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod

import numpy as np
import psutil
from numpy.typing import DTypeLike
from sklearn import get_config

from .typing import Array, Matmul

# A tile of scores and its temporaries should stay in the processor's cache.
_TILE_CELLS = 2**18
_TILE_BYTES_PER_CELL = 64
# glibc puts blocks of this size on its heap, whatever its settings.
_HEAP_BLOCK, _SPARE_BYTES = 120_000, 2**25


def rows_that_fit(row_bytes: float) -> int:
    """Count the rows of this size that fit in scikit-learn's `working_memory`."""
    return max(1, int(get_config()["working_memory"] * 2**20 / max(row_bytes, 1)))


def runs(n: int, size: int) -> list[slice]:
    """Split `n` rows into runs of at most `size`, or of one row if none would fit."""
    size = max(size, 1)
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


def tiles(n_train: int, n_queries: int) -> list[slice]:
    """Split the training rows into runs to score against a block of queries."""
    cells = min(_TILE_CELLS, rows_that_fit(_TILE_BYTES_PER_CELL))
    return runs(n_train, cells // max(n_queries, 1))


class Buffers:
    """Arrays that one loop over tiles writes to again and again.

    The system would zero the pages of each new temporary, which can take longer than
    the arithmetic on it.
    """

    def __init__(self) -> None:
        self._held: dict[str, Array] = {}

    def __call__(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an array of junk, in the memory of the last one of this name."""
        held, size = self._held.get(name), prod(shape)
        if held is None or held.size < size or held.dtype != dtype:
            held = self._held[name] = np.empty(size, dtype)
        return held[:size].reshape(shape)

    def matmul(self, name: str) -> Matmul:
        """Return a matrix product that writes to the array of this name."""
        return lambda A, B: np.matmul(
            A, B, out=self(name, (len(A), B.shape[1]), np.result_type(A, B))
        )


@contextmanager
def spare_memory() -> Iterator[None]:
    """Let a loop's large temporaries reuse memory that has been touched already.

    glibc hands large freed blocks back to the system, and in a Dask worker all that
    pass 128 KB. Faulting their pages in again can take twice as long as the arithmetic.
    It does reuse a gap in its heap, so this leaves one below a block that stays in use.
    The gap costs only the pages that are written to, and no setting is changed.
    """
    blocks = [
        np.empty(_HEAP_BLOCK, np.uint8) for _ in range(_SPARE_BYTES // _HEAP_BLOCK)
    ]
    del blocks[:-1]
    yield


def check_fits(name: str, shape: tuple[int, ...], remedy: str) -> None:
    """Refuse to make an array of doubles that the free memory cannot hold."""
    size, free = 8 * prod(shape), psutil.virtual_memory().available
    if size > free:
        raise ValueError(
            f"{name} would have shape {shape} and take {size / 1e9:,.1f} GB, but "
            f"{free / 1e9:,.1f} GB of memory are free. {remedy}"
        )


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
