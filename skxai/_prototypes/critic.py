"""MMD-critic (Kim, Khanna and Koyejo 2016), from row means and one column a pick."""

from collections.abc import Callable
from functools import partial
from typing import Any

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
    X, gamma = cloud.X, kernel.gamma
    error = 1e-7 * (16 + X.shape[1] ** 0.5) * (1 + gamma * cloud.norms.max())
    is_double = X.dtype == np.float64 and not sparse.issparse(X)
    is_worth = _SCREENED_ROWS <= cloud.size <= EXACT_ROWS and kernel.name != "linear"
    if not (is_double and is_worth and error < 1e-3):
        means = kernel_means(kernel, cloud, weights, groups)
        return greedy_prototypes(kernel, cloud, means, groups, n), means

    # With the bandwidth folded in, no value can leave the range of single precision.
    rough = Cloud.of(np.multiply(X, gamma**0.5, out=np.empty(X.shape, np.float32)))
    means = kernel_means(unit := Kernel(kernel.name, 1), rough, weights, groups)
    referee = _Referee(kernel, cloud, weights, groups, error, means.max())
    return greedy_prototypes(unit, rough, means, groups, n, referee.choose), means


class _Referee:
    """Exact gains, for the few rows whose rough ones come within `error` of the best.

    `error` is relative to the kernel's sums, whose mean is at most `highest`.
    """

    def __init__(
        self,
        kernel: Kernel,
        cloud: Cloud,
        weights: Array,
        groups: Array,
        error: float,
        highest: float,
    ) -> None:
        self._sums = partial(group_sums, kernel, cloud, groups)
        self._weights, self._error, self._highest = weights, error, highest
        # For the rows seen so far: their means, and sums over the first `_n_picks`.
        self._means, self._crowding = np.zeros((2, cloud.size))
        self._is_seen, self._n_picks = np.zeros(cloud.size, dtype=bool), 0

    def choose(self, gains: Array, picks: list[int]) -> int:
        """Return the row of the highest exact gain."""
        best = gains.max()
        is_close = gains >= best - self._error * (4 * self._highest + abs(best))
        if len(close := np.flatnonzero(is_close)) == 1:
            return int(close[0])
        seen, new = np.flatnonzero(self._is_seen), close[~self._is_seen[close]]
        self._means[new] = self._sums(new, slice(None), self._weights)
        for rows, others in (seen, picks[self._n_picks :]), (new, picks):
            self._crowding[rows] += self._sums(rows, others, np.ones(len(others)))
        self._is_seen[new], self._n_picks = True, len(picks)
        exact = self._means[close] - self._crowding[close] / (len(picks) + 1)
        return int(close[exact.argmax()])


def group_sums(
    kernel: Kernel, cloud: Cloud, groups: Array, rows: Any, others: Any, weights: Array
) -> Array:
    """Sum the weighted kernel from each of `rows` to the `others` in its group."""
    own, theirs = groups[rows], groups[others]
    present, columns = np.unique(own, return_inverse=True)
    by_group = weights[:, None] * (theirs[:, None] == present)
    sums = kernel.times(cloud.take(rows), cloud.take(others), by_group)
    return sums[np.arange(len(own)), columns]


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
    factor = np.linalg.cholesky(gram / scale + 1e3 + 1e-4 * np.eye(n))
    best = nnls(factor.T, np.linalg.solve(factor, means / scale + 1e3), maxiter=30 * n)[
        0
    ]
    return best / best.sum()
