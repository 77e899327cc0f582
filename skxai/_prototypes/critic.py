"""MMD-critic (Kim, Khanna and Koyejo 2016), from row means and one column a pick."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from scipy import sparse
from scipy.optimize import nnls

from .._kernels import Cloud, Kernel
from .._utils.typing import Array

#: Up to this many rows, kernel means and selections are exact.
EXACT_ROWS = 20_000
_LANDMARKS = 4096
# Fewer rows take too little time for single precision to save any.
_SCREENED_ROWS = 2000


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
    kernel: Kernel,
    cloud: Cloud,
    means: Array,
    groups: Array,
    n: int,
    choose: Callable[[Array, list[int]], int] = lambda gains, _: int(gains.argmax()),
) -> Array:
    """Add, `n` times, the row that brings the picks' MMD from the data lowest.

    The kernel between rows of different groups counts as zero. `choose` picks a row,
    given each one's gain and the earlier picks.
    """
    crowding = kernel.diagonal(cloud).astype(np.float64)
    picks: list[int] = []
    for size in range(1, n + 1):
        picks.append(pick := choose(2 * means - crowding / size, picks))
        crowding += 2 * kernel(cloud.take([pick]), cloud)[0] * (groups == groups[pick])
        crowding[pick] = np.inf
    return np.array(picks)


def mmd_prototypes(
    kernel: Kernel, cloud: Cloud, weights: Array, groups: Array, n: int
) -> tuple[Array, Array]:
    """Return the `greedy_prototypes` of all rows, and their `kernel_means`.

    Single precision is twice as fast, so it goes first where it can. Double precision
    then decides among the rows whose gains are within its error of the best.
    """
    X = cloud.X
    is_double = X.dtype == np.float64 and not sparse.issparse(X)
    if is_double and _SCREENED_ROWS <= len(X) <= EXACT_ROWS and kernel.name != "linear":
        with suppress(_TooCloseError):
            return _screened(kernel, cloud, weights, groups, n)
    means = kernel_means(kernel, cloud, weights, groups)
    return greedy_prototypes(kernel, cloud, means, groups, n), means


class _TooCloseError(Exception):
    """Single precision cannot tell enough rows apart to save any time."""


def _screened(
    kernel: Kernel, cloud: Cloud, weights: Array, groups: Array, n: int
) -> tuple[Array, Array]:
    # A kernel's relative error grows with the terms that cancel in its exponent.
    errors = 1e-7 * (8 + cloud.X.shape[1] ** 0.5) * (1 + kernel.gamma * cloud.norms)
    if errors.max() > 1e-3:
        raise _TooCloseError
    # With the bandwidth folded in, no value can leave the range of single precision.
    unit, scaled = Kernel(kernel.name, 1), np.empty(cloud.X.shape, np.float32)
    rough = Cloud.of(np.multiply(cloud.X, kernel.gamma**0.5, out=scaled))
    means = kernel_means(unit, rough, weights, groups)
    budget = 3 * n

    def exact_gain(row: int, picks: list[int]) -> float:
        similarities = kernel(cloud.take([row]), cloud)[0] * (groups == groups[row])
        return similarities @ weights - similarities[picks].sum() / (len(picks) + 1)

    def choose(gains: Array, picks: list[int]) -> int:
        nonlocal budget
        best = int(gains.argmax())
        slack = errors * (4 * means - gains[best])  # the two sums, added
        close = np.flatnonzero(gains + slack >= gains[best] - slack[best]).tolist()
        if len(close) <= 1:
            return best
        if (budget := budget - len(close)) < 0:
            raise _TooCloseError
        return max(close, key=partial(exact_gain, picks=picks))

    return greedy_prototypes(unit, rough, means, groups, n, choose), means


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


def best_weights(kernel: Kernel, chosen: Cloud, means: Array) -> Array:
    """Return the weights, non-negative and summing to 1, of the least MMD.

    `means` are those of the kernel between each `chosen` row and all rows.
    """
    gram, n = kernel(chosen, chosen).astype(np.float64), chosen.size
    # A large constant in the kernel holds the sum at 1, and a ridge settles ties.
    scale = gram.diagonal().mean() or 1
    system, sides = gram / scale + 1e3 + 1e-4 * np.eye(n), means / scale + 1e3
    if (best := np.linalg.solve(system, sides)).min() < 0:
        factor = np.linalg.cholesky(system)
        best = nnls(factor.T, np.linalg.solve(factor, sides), maxiter=30 * n)[0]
    return best / best.sum()
