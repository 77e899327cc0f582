"""Checksums that cost one pass over memory, for data that is held by reference."""

import zlib
from collections.abc import Mapping

import numpy as np
from scipy import sparse

from .optional import is_instance
from .typing import Array, Matrix, Rows


def row_checksums(X: Matrix) -> Array:
    """Hash each row's values, whatever the layout or the order of sparse entries."""
    # Odd multipliers lose no bit. Integer sums wrap around, and ignore their order.
    odd = np.arange(1, 1 + np.prod(X.shape[1:], dtype=int), dtype=np.uint64)
    odd *= np.uint64(0x9E3779B97F4A7C15)
    odd = ((odd ^ (odd >> np.uint64(31))) | np.uint64(1)).reshape(X.shape[1:])
    # A float's sign and exponent are its top bits, which a product would push out.
    swapped = np.dtype(f"u{X.dtype.itemsize}").newbyteorder()
    if sparse.issparse(X):
        bits = X.data.view(swapped).astype(np.uint64)
        return sparse.csr_array((bits, X.indices, X.indptr), X.shape) @ odd
    axes = "abcdefgh"[: X.ndim - 1]
    return np.einsum(f"r{axes},{axes}->r", X.view(swapped), odd, dtype=np.uint64)


def checksum(X: Rows) -> int:
    """Hash whatever of `X` a later write to the user's data could change."""
    if isinstance(X, Mapping):
        return hash(tuple(map(checksum, X.values())))
    if is_instance(X, "pandas.DataFrame"):
        return hash(tuple(checksum(column) for _, column in X.items()))
    if is_instance(X, "pandas.Series") and isinstance(X.dtype, np.dtype):
        X = X.to_numpy()
    if not (isinstance(X, np.ndarray) or sparse.issparse(X)):
        return 0
    if X.dtype.kind in "biuf" and X.dtype.itemsize <= 8:
        return zlib.crc32(np.ascontiguousarray(row_checksums(X)).data)
    return zlib.crc32(X.tobytes())  # of objects, their addresses
