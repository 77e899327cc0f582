"""Keeping native thread pools from competing for the same cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import LibController, ThreadpoolController

_lock = threading.Lock()
_holders: list[None] = []
_blas_limit = ExitStack()
# Finding the libraries takes a millisecond, and NumPy's is always among the first.
_first_pools = cache(ThreadpoolController)


def _resize(pool: LibController, n_threads: int) -> None:
    # From threadpoolctl 3.8, OpenBLAS obeys only the first thread to resize it. The
    # one that restores it may be another.
    release = getattr(pool, "clear_controlling_thread", lambda force: None)
    release(force=True)
    pool.set_num_threads(n_threads)
    release(force=True)


@contextmanager
def _divide(pools: ThreadpoolController, api: str, among: float) -> Iterator[None]:
    sizes = [(p, p.num_threads) for p in pools.select(user_api=api).lib_controllers]
    share = max(1, int(min((size for _, size in sizes), default=1) / among))
    with ExitStack() as restore:
        for pool, size in sizes:
            restore.callback(_resize, pool, size)
            _resize(pool, share)
        yield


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
