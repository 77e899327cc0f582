"""Keeping native thread pools from competing for the same cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_holders: list[None] = []
_blas_limit = ExitStack()
# Finding the libraries takes a millisecond, and NumPy's is always among the first.
_first_pools = cache(ThreadpoolController)


def _divide(pools: ThreadpoolController, api: str, among: float) -> Any:
    pools = pools.select(user_api=api)
    threads = min((pool.num_threads for pool in pools.lib_controllers), default=1)
    return pools.limit(limits=max(1, int(threads / among)))


@contextmanager
def _blas_divided(pools: ThreadpoolController, among: float) -> Iterator[None]:
    # The setting belongs to the whole process, so the last thread to leave restores it.
    with _lock:
        if not _holders:
            _blas_limit.enter_context(_divide(pools, "blas", among))
        _holders.append(None)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _blas_limit.close()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Run small products on the calling thread alone.

    BLAS's threads spin for a while after a product, which halves the speed of a model
    that runs next on OpenMP or torch.
    """
    with _blas_divided(_first_pools(), float("inf")):
        yield


@contextmanager
def share_of_cores(pools: ThreadpoolController, n_workers: int) -> Iterator[None]:
    """Give one of `n_workers` threads its share of BLAS's and OpenMP's threads."""
    with _blas_divided(pools, n_workers), _divide(pools, "openmp", n_workers):
        yield
