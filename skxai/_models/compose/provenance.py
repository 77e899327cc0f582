"""Which of a sampler's input rows each of its output rows came from.

A row that equals an input is that input. SMOTE and its kin put any other on the line
between two rows of its class, which share it by how near each is.
"""

import numpy as np
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder

from ..._kernels import Cloud
from ..._utils.blocks import runs
from ..._utils.checksum import row_checksums
from ..._utils.rows import is_frame, stack
from ..._utils.tables import column_arrays
from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..training import NotReplayableError

# The nearer end of a row's line is among this many of its nearest neighbours.
_CANDIDATES = 8
_BLOCK_CELLS = 2**20


def selection(rows: Array, n: int) -> Matrix:
    """Return the shares of rows that are copies of these, out of `n`."""
    return sparse.eye_array(n, format="csr")[rows]


def trace_sources(
    sampler: Estimator, X: Rows, y: Array, new_X: Rows, new_y: Array
) -> Matrix:
    """Return sparse (output rows, input rows) shares, which sum to 1 in each row."""
    n, points = len(y), _points(X, new_X)
    classes = np.unique(np.concatenate([y, new_y]), return_inverse=True)[1]
    keys = row_checksums(points) + classes.astype(np.uint64)
    first = _match(keys[:n], keys[n:])
    second, share = first.copy(), np.zeros(len(first))
    if len(axes := getattr(sampler, "continuous_features_", [])) and not is_frame(X):
        points = points if X.dtype == object else points[:, axes]
    for label in np.unique(classes[n:][first < 0]):
        is_member = classes[n:] == label
        made = np.flatnonzero(is_member & (first < 0))
        real = np.flatnonzero(classes[:n] == label)
        is_shrinking = getattr(sampler, "_sampling_type", None) == "under-sampling"
        # SMOTEN takes each value from a vote of many rows.
        is_voted = type(sampler).__name__ == "SMOTEN"
        if is_shrinking or is_voted or len(made) == is_member.sum():
            raise NotReplayableError(
                f"{type(sampler).__name__} made rows that cannot be traced to one "
                "or two that it got. Resample first, and give the explainer the later "
                "steps with the resampled rows."
            )
        originals = points[real]
        center = 0 if sparse.issparse(points) else originals.mean(axis=0)
        cloud = Cloud.of(originals - center)
        for run in runs(len(made), _BLOCK_CELLS // len(real)):
            rows = made[run]
            near, far, share[rows] = _lines(Cloud.of(points[n + rows] - center), cloud)
            first[rows], second[rows] = real[near], real[far]
    return (
        sparse.diags_array(1 - share) @ selection(first, n)
        + sparse.diags_array(share) @ selection(second, n)
    ).tocsr()


def _points(X: Rows, new_X: Rows) -> Matrix:
    """Stack two tables as numbers. Categories count only to tell rows apart."""
    if sparse.issparse(X):
        return stack([X, new_X]).astype(np.float64)
    old, new = (
        column_arrays(A if is_frame(A) else np.reshape(A, (len(A), -1)))
        for A in (X, new_X)
    )
    numbers, flags = [], []
    for column in map(np.concatenate, zip(old, new, strict=True)):
        try:
            numbers.append(np.nan_to_num(column.astype(np.float64))[:, None])
        except (TypeError, ValueError):
            flags.append(OneHotEncoder().fit_transform(column.astype(str)[:, None]))
    spread = min((s for c in numbers if (s := c.std())), default=1.0)
    return stack([*numbers, *(1e-6 * spread * flag for flag in flags)], axis=1)


def _match(keys: Array, new_keys: Array) -> Array:
    """Find each new key among `keys`, or give -1. Equal ones take turns."""
    order, new_order = (np.argsort(k, kind="stable") for k in (keys, new_keys))
    start, stop = (
        keys[order].searchsorted(new_keys, side) for side in ("left", "right")
    )
    turn = np.argsort(new_order) - new_keys[new_order].searchsorted(new_keys)
    found = start + turn % np.maximum(stop - start, 1)
    return np.where(stop > start, order[np.minimum(found, len(keys) - 1)], -1)


def _lines(made: Cloud, real: Cloud) -> tuple[Array, Array, Array]:
    """Return the ends of the line through each made row, and the far end's share."""
    distances = made.distances(real)
    near, far = np.zeros((2, made.size), dtype=np.intp)
    share, least = np.zeros(made.size), np.full(made.size, np.inf)
    untried, rows = distances.copy(), np.arange(made.size)
    for _ in range(min(_CANDIDATES, real.size)):
        start = untried[rows].argmin(axis=1)
        untried[rows, start] = np.inf
        # By the law of cosines, with all lengths squared.
        offset, lengths = distances[rows, start], real.take(start).distances(real)
        along = (offset[:, None] + lengths - distances[rows]) / 2
        steps = np.clip(along / np.maximum(lengths, 1e-300), -1, 1)
        misses = offset[:, None] - steps * (2 * along - steps * lengths)
        end = misses.argmin(axis=1)
        miss, step = (a[np.arange(len(rows)), end] for a in (misses, steps))
        better = miss < least[rows]
        for result, found in (near, start), (far, end), (share, step), (least, miss):
            result[rows[better]] = found[better]
        if not len(
            rows := rows[least[rows] > 1e-8 * offset + 1e-12 * made.norms[rows]]
        ):
            break
    return near, far, share.clip(0, 1)
