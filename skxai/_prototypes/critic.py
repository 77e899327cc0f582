"""MMD-critic (Kim, Khanna and Koyejo 2016), from row means and one column a pick."""

import numpy as np
from scipy.optimize import nnls

from .._kernels import Cloud, Kernel
from .._utils.typing import Array

#: Up to this many rows, kernel means and selections are exact.
EXACT_ROWS = 20_000
_LANDMARKS = 4096


def kernel_means(kernel: Kernel, cloud: Cloud, weights: Array, groups: Array) -> Array:
    """Return each row's weighted sum of the kernel over the rows of its group.

    A group of more than `EXACT_ROWS` is represented by a sample.
    """
    means = np.empty(cloud.size)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        members = cloud if len(rows) == cloud.size else cloud.take(rows)
        if len(rows) <= EXACT_ROWS:
            means[rows] = kernel.sums(members, weights[rows])
        else:
            sample = np.random.default_rng(0).choice(
                len(rows), _LANDMARKS, replace=False
            )
            shares = weights[rows[sample]]
            means[rows] = kernel.times(
                members,
                members.take(sample),
                shares * weights[rows].sum() / shares.sum(),
            )
    return means


def greedy_prototypes(
    kernel: Kernel, cloud: Cloud, means: Array, groups: Array, n: int
) -> Array:
    """Add, `n` times, the row that brings the picks' MMD from the data lowest.

    The kernel between rows of different groups counts as zero.
    """
    crowding, picks = kernel.diagonal(cloud).astype(np.float64), []
    for size in range(1, n + 1):
        picks.append(pick := int(np.argmax(2 * means - crowding / size)))
        crowding += (
            2 * kernel(cloud, cloud.take([pick]))[:, 0] * (groups == groups[pick])
        )
        crowding[pick] = np.inf
    return np.array(picks)


def greedy_criticisms(
    kernel: Kernel, cloud: Cloud, witness: Array, taken: Array, n: int
) -> Array:
    """Add, `n` times, the row that most raises sum |witness| + log det K(picks).

    The determinant grows by the row's variance given the picks so far, which a
    Cholesky factor keeps up to date.
    """
    gain = np.abs(witness)
    gain[taken] = -np.inf
    variance = kernel.diagonal(cloud).astype(np.float64)
    floor = 1e-12 * (variance.max() or 1)
    factor, picks = np.empty((n, cloud.size)), np.empty(n, dtype=np.intp)
    for i in range(n):
        picks[i] = pick = int(np.argmax(gain + np.log(np.maximum(variance, floor))))
        column = kernel(cloud, cloud.take([pick]))[:, 0] - factor[:i, pick] @ factor[:i]
        factor[i] = column / np.sqrt(variance[pick]) if variance[pick] > floor else 0
        variance -= np.square(factor[i])
        gain[pick] = -np.inf
    return picks


def best_weights(kernel: Kernel, cloud: Cloud, weights: Array, picks: Array) -> Array:
    """Return the picks' weights, non-negative and summing to 1, of the least MMD."""
    chosen = cloud.take(picks)
    gram, means = (
        kernel(chosen, chosen).astype(np.float64),
        kernel.times(chosen, cloud, weights),
    )
    # A large constant in the kernel holds the sum at 1, and a ridge settles ties.
    scale = gram.diagonal().mean() or 1
    factor = np.linalg.cholesky(gram / scale + 1e3 + 1e-4 * np.eye(len(picks)))
    best = nnls(
        factor.T, np.linalg.solve(factor, means / scale + 1e3), maxiter=30 * len(picks)
    )[0]
    return best / best.sum()
