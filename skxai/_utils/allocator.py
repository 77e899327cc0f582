"""Having glibc reuse the memory of temporaries, in place of asking the kernel again.

It unmaps each large block that is freed, until it has seen a larger one come and go.
Faulting every tile's pages in afresh takes up to three times as long as the arithmetic.
"""

import ctypes
import platform
from functools import cache

# The largest block that glibc learns to keep, and its names for three settings.
_KEPT_BYTES = 31 * 2**20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


@cache
def reuse_freed_memory() -> None:
    """Free one large block that was never touched, which costs nothing."""
    bytes(_KEPT_BYTES)


@cache
def reuse_freed_memory_in_worker() -> None:
    """Set what glibc would learn, since Dask starts workers with the learning off."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES)
        # A thread's last heap is unmapped whenever it empties, unless there is a pad.
        mallopt(_M_TOP_PAD, _KEPT_BYTES)
