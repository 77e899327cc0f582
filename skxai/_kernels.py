"""Kernels and bandwidths: arrays in, arrays out."""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import safe_sparse_dot

from ._utils.typing import Array, Matmul, Matrix

KERNELS = {"rbf", "imq", "linear"}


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


def squared_distances(products: Array, left_norms: Array, right_norms: Array) -> Array:
    """Turn dot products and squared norms into squared distances."""
    distances = products * -2
    distances += left_norms[:, None]
    distances += right_norms
    return np.maximum(distances, 0, out=distances)


def radial(kernel: str, distances: Array, gamma: float) -> Array:
    """Evaluate the ``"rbf"`` or ``"imq"`` kernel at squared distances."""
    if kernel == "rbf":
        exponent = distances * -gamma
        return np.exp(exponent, out=exponent)
    return 1 / np.sqrt(1 + gamma * distances)


def median_squared_distance(X: Matrix) -> float:
    """Return the median over pairs of rows that differ, or 1 if no pair does."""
    X = X.astype(np.float64)
    if not sparse.issparse(X):
        X = X - X[0]
    norms = paired_inner(X, X)
    distances = squared_distances(inner(X, X), norms, norms)
    distances = distances[distances > 1e-12 * distances.max()]
    return float(np.median(distances)) if distances.size else 1.0
