"""Keeping BLAS's threads from competing with other threads for the cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .sklearn_private import threadpool_controller

_lock = threading.Lock()
_holders: list[None] = []
_limit = ExitStack()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Run small products on the calling thread alone.

    BLAS's threads spin for a while after a product, which halves the speed of a model
    that runs next on OpenMP or torch. The setting belongs to the whole process, so it
    is restored only when the last thread leaves.
    """
    with _lock:
        if not _holders:
            _limit.enter_context(
                threadpool_controller().limit(limits=1, user_api="blas")
            )
        _holders.append(None)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _limit.close()
