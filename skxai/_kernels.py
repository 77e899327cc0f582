"""Kernels and bandwidths: arrays in, arrays out."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import safe_sparse_dot

from ._utils.blocks import Buffers, runs
from ._utils.rows import dense, spaced
from ._utils.scaling import divide_columns
from ._utils.typing import Array, Matmul, Matrix

KERNELS = {"rbf", "imq", "linear"}
_TILE = 512


def inner(A: Matrix, B: Matrix, matmul: Matmul = np.matmul) -> Array:
    """Return the dense matrix of dot products between rows of `A` and rows of `B`."""
    if sparse.issparse(A) or sparse.issparse(B):
        return safe_sparse_dot(A, B.T, dense_output=True)
    return matmul(A, B.T)


def paired_inner(A: Matrix, B: Matrix) -> Array:
    """Return the dot product of each row of `A` with the same row of `B`."""
    if sparse.issparse(A):
        return np.asarray(A.multiply(B).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", A, B)


def squared_distances(
    products: Array, left_norms: Array, right_norms: Array, out: Array | None = None
) -> Array:
    """Turn dot products and squared norms into squared distances."""
    distances = np.multiply(products, -2, out=out)
    distances += left_norms[:, None]
    distances += right_norms
    return np.maximum(distances, 0, out=distances)


def radial(
    kernel: str, distances: Array, gamma: float, out: Array | None = None
) -> Array:
    """Evaluate the ``"rbf"`` or ``"imq"`` kernel at squared distances."""
    values = np.multiply(distances, -gamma, out=out)
    if kernel == "rbf":
        return np.exp(values, out=values)
    np.sqrt(np.subtract(1, values, out=values), out=values)
    return np.reciprocal(values, out=values)


def _center(X: Array) -> Array:
    """Return a point amid dense rows, which no gross outlier moves."""
    return np.median(X[spaced(len(X), 101)], axis=0)


def distances_between(X: Matrix) -> Array:
    """Return the squared distances among a few rows, exactly 0 between equal ones."""
    X = X.astype(np.float64)
    if not sparse.issparse(X):
        X = X - _center(X)
    norms = paired_inner(X, X)
    distances = squared_distances(inner(X, X), norms, norms)
    distances[distances <= 1e-12 * np.add.outer(norms, norms)] = 0
    return distances


def median_squared_distance(distances: Array) -> float:
    """Return the median of `distances_between` rows that differ, or 1 if none do."""
    # NumPy sorts several times as fast as it finds a median.
    values = np.sort(distances, axis=None)
    values = values[values.searchsorted(0, side="right") :]
    middle = values[(len(values) - 1) // 2 : len(values) // 2 + 1]
    return float(middle.mean()) if len(values) else 1.0


def _reaches_far(X: Array, center: Array, units: Array | None) -> bool:
    """Tell whether float32 would lose the distances among a group of outliers."""
    rows = np.vstack([X.min(axis=0), X.max(axis=0), X[spaced(len(X), 101)]])
    rows = divide_columns(rows.astype(np.float64) - center, units)
    usual = np.median(np.linalg.norm(rows[2:], axis=1))
    return bool(np.abs(rows[:2]).max() > 100 * usual > 0)


class Coordinates:
    """Puts any rows in the form that the training rows `X` have, ready for a kernel.

    Each column is divided by its entry in `units`, if there are any.
    """

    def __init__(self, X: Matrix, kernel: str, units: Array | None = None) -> None:
        self.is_sparse = sparse.issparse(X)
        self.dtype = np.float64 if self.is_sparse else X.dtype
        self._units = units
        # Radial kernels ignore a shift, and large offsets would cancel in distances.
        self._center = None
        if kernel != "linear" and not self.is_sparse:
            self._center = _center(X)
            if self.dtype == np.float32 and _reaches_far(X, self._center, units):
                self.dtype, self._center = np.float64, self._center.astype(np.float64)
        # Among rows of length 1, as TF-IDF makes them, an empty one would be nearer to
        # any query than most real matches. A column of its own gives it length 1 too.
        is_empty = paired_inner(X, X) == 0
        self._marks_empty = False
        if is_empty.any():
            others = divide_columns(X[~is_empty], units)
            self._marks_empty = np.allclose(paired_inner(others, others), 1)

    def __call__(self, X: Matrix) -> tuple[Matrix, Array]:
        """Return the rows, and the mask of empty ones as one column, or none."""
        X = sparse.csr_array(X) if self.is_sparse else dense(X)
        marks = np.empty((X.shape[0], 0), dtype=bool)
        if self._marks_empty:
            marks = (paired_inner(X, X) == 0)[:, None]
        if self._center is not None:
            X = X - self._center
        X = divide_columns(X, self._units)
        values = X.data if self.is_sparse else X
        largest = max(values.max(initial=0), -values.min(initial=0))
        if not largest < np.sqrt(np.finfo(self.dtype).max / X.shape[1]) / 1e3:
            raise ValueError(
                f"X holds a value of size {largest:.3g}, whose distances from the "
                f"other rows overflow {np.dtype(self.dtype)}. Clip or drop it."
            )
        return X.astype(self.dtype, copy=False), marks


class Cloud(NamedTuple):
    """Points, with their squared norms."""

    X: Matrix
    norms: Array

    @classmethod
    def of(cls, X: Matrix) -> "Cloud":
        """Compute the norms."""
        return cls(X, paired_inner(X, X))

    @property
    def size(self) -> int:
        """The number of points."""
        return len(self.norms)

    def take(self, rows: slice | Array | list[int]) -> "Cloud":
        """Select points."""
        return Cloud(self.X[rows], self.norms[rows])

    def distances(self, other: "Cloud", matmul: Matmul = np.matmul) -> Array:
        """Return the squared distance from each point to each of `other`."""
        products = inner(self.X, other.X, matmul)
        return squared_distances(products, self.norms, other.norms, out=products)


@dataclass(frozen=True)
class Kernel:
    """One of `KERNELS`, with sums over it that never hold the whole matrix."""

    name: str
    gamma: float

    def __call__(self, a: Cloud, b: Cloud, matmul: Matmul = np.matmul) -> Array:
        """Return the kernel between each of `a` and each of `b`."""
        if self.name == "linear":
            return inner(a.X, b.X, matmul)
        distances = a.distances(b, matmul)
        return radial(self.name, distances, self.gamma, out=distances)

    def diagonal(self, a: Cloud) -> Array:
        """Return the kernel between each point and itself."""
        return a.norms if self.name == "linear" else np.ones_like(a.norms)

    def times(self, a: Cloud, b: Cloud, weights: Array) -> Array:
        """Return ``self(a, b) @ weights``."""
        result = np.zeros((a.size, *weights.shape[1:]))
        matmul = Buffers().matmul("tile")
        for rows in runs(a.size, _TILE):
            own = a.take(rows)
            for columns in runs(b.size, _TILE):
                tile = self(own, b.take(columns), matmul)
                result[rows] += tile @ weights[columns].astype(tile.dtype)
        return result

    def sums(self, a: Cloud, weights: Array) -> Array:
        """Return ``self(a, a) @ weights``, in half the time."""
        result, weights = np.zeros(a.size), weights.astype(a.norms.dtype)
        for rows, columns, tile in self._upper_tiles(a):
            result[rows] += tile @ weights[columns]
            if rows != columns:
                result[columns] += weights[rows] @ tile
        return result

    def _upper_tiles(self, a: Cloud) -> Iterator[tuple[slice, slice, Array]]:
        """Yield the tiles of ``self(a, a)`` from its diagonal up, in one buffer."""
        parts = [(rows, a.take(rows)) for rows in runs(a.size, _TILE)]
        matmul = Buffers().matmul("tile")
        if self.name != "rbf" or sparse.issparse(a.X):
            for (rows, own), (columns, other) in combinations_with_replacement(
                parts, 2
            ):
                yield rows, columns, self(own, other, matmul)
            return
        # With two more columns, the product is the exponent. That saves four passes.
        right = np.column_stack([a.X, np.ones_like(a.norms), a.norms])
        # Rounding can make it positive, which matters only if its terms are large.
        is_rough = self.gamma * a.norms.max() > 100
        for i, (rows, own) in enumerate(parts):
            left = np.column_stack([-2 * own.X, own.norms, np.ones_like(own.norms)])
            left *= -self.gamma
            for columns, _ in parts[i:]:
                tile = matmul(left, right[columns].T)
                if is_rough:
                    np.minimum(tile, 0, out=tile)
                yield rows, columns, np.exp(tile, out=tile)


def make_kernel(name: str, gamma: float | str, X: Matrix) -> Kernel:
    """Return a kernel. ``"auto"`` is 4 over the median squared distance in `X`."""
    if isinstance(gamma, str):
        sample = X[spaced(X.shape[0], 500)]
        gamma = 4 / median_squared_distance(distances_between(sample))
    return Kernel(name, float(gamma))
