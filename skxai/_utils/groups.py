"""Moving the rows of a matrix to and from their groups, such as a tree's leaves.

Both are products with a sparse matrix that has one entry a row. They call SciPy's
kernels directly: its public product cannot add in place, which doubles the time of a
loop over trees.
"""

from functools import lru_cache

import numpy as np
from scipy.sparse._sparsetools import csc_matvecs, csr_matvecs

from .typing import Array


def sum_by_group(groups: Array, rows: Array, n_groups: int) -> Array:
    """Return the sum of the `rows` in each group."""
    n, width = rows.shape
    sums, (starts, ones) = np.zeros((n_groups, width)), _one_entry_each(n)
    groups = groups.astype(np.intp, copy=False)
    csc_matvecs(n_groups, n, width, starts, groups, ones, rows.ravel(), sums.ravel())
    return sums


def add_by_group(rows: Array, factors: Array, values: Array, groups: Array) -> None:
    """Do ``rows += factors[:, None] * values[groups]`` for C-ordered doubles."""
    n, width = rows.shape
    starts, _ = _one_entry_each(n)
    csr_matvecs(
        n, len(values), width, starts, groups, factors, values.ravel(), rows.ravel()
    )


@lru_cache(maxsize=2)
def _one_entry_each(n: int) -> tuple[Array, Array]:
    return np.arange(n + 1), np.ones(n)
