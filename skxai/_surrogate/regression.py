"""Weighing samples by their distance, and fitting a linear model to them."""

from typing import NamedTuple

import numpy as np

from .._utils.threads import one_blas_thread
from .._utils.typing import Array

# Relative to a feature's variance. It settles ties and shrinks next to nothing.
RIDGE = 1e-10


def kernel_weights(distances: Array, width: float) -> Array:
    """Return exp(-distance² / width²), scaled so that the largest is 1."""
    squares = np.square(distances, dtype=np.float64)
    return np.exp((squares.min() - squares) / width**2)


def effective_size(weights: Array) -> Array:
    """Count the equally weighted samples that would be worth as much (Kish 1965)."""
    return weights.sum() ** 2 / (weights @ weights)


def r_squared(outputs: Array, errors: Array, weights: Array) -> Array:
    """Return the share of the weighted variance explained: 1 if there is none."""
    shares = weights / weights.sum()
    total, left = (
        shares @ np.square(x - shares @ x) for x in (outputs - outputs[0], errors)
    )
    return 1 - left / np.where(total > 0, total, np.inf)


class LinearFit(NamedTuple):
    """A weighted least-squares fit to each of k outputs."""

    #: Shape (features, k).
    coef: Array
    #: Like `coef`: how far other masks would move it. It is 0 if all were tried.
    std_error: Array
    intercept: Array
    r2: Array


@one_blas_thread()
def fit_masks(masks: Array, outputs: Array, weights: Array) -> LinearFit:
    """Fit outputs of shape (samples, k) on the masks that `balanced_masks` gave."""
    shares, shifted = weights / weights.sum(), outputs - outputs[0]
    varies = ~masks.all(axis=0)
    means = shares @ masks
    Z, Y = (masks - means) * varies, shifted - shares @ shifted
    weighted = shares * Z.T
    readout = np.linalg.inv(weighted @ Z + RIDGE * np.eye(Z.shape[1])) @ weighted
    coef = readout @ Y
    errors = Y - Z @ coef

    design, n_pairs = masks[:, varies], len(masks) // 2
    paired = np.r_[:n_pairs, -n_pairs:0]  # an odd budget leaves one mask single
    if len(masks) == 2 ** design.shape[1]:
        variance = np.zeros_like(coef)
    elif n_pairs > varies.sum() and (design[:n_pairs] != design[-n_pairs:]).all():
        parts = readout[:, paired], errors[paired], shares[paired]
        variance = _paired_variance(design[:n_pairs], *parts)
    else:
        freedom = 1 - shares @ shares - np.einsum("fs,sf,s", readout, Z, shares)
        misfit = shares @ np.square(errors)
        variance = np.outer(np.square(readout).sum(axis=1), misfit)
        variance = variance / freedom if freedom > 1e-6 else variance + np.inf
    r2 = r_squared(outputs, errors, weights)
    if varies.any() and effective_size(weights) < 1.001:
        # So narrow a kernel leaves one sample, which says nothing of any slope.
        variance, r2 = variance + np.inf, 0 * r2
    return LinearFit(
        coef=coef,
        std_error=np.sqrt(variance),
        intercept=shares @ outputs - means @ coef,
        r2=r2,
    )


def _paired_variance(
    half: Array, readout: Array, errors: Array, shares: Array
) -> Array:
    """Return the coefficients' variance, where masks come with their complements.

    A pair's errors have a part in common, which holds the interactions of two features
    and cancels but for the pair's unequal weights. The part in which they differ does
    not cancel, but is much smaller.
    """
    n, signs = len(half), 2.0 * half - 1
    common, differing = (errors[:n] + errors[n:]) / 2, (errors[:n] - errors[n:]) / 2
    # The first part's leak into the coefficients must not count again in the second.
    gram = signs.T @ signs + RIDGE * np.eye(signs.shape[1])
    differing -= signs @ np.linalg.solve(gram, signs.T @ differing)
    of_pairs = shares[:n] + shares[n:]
    of_common = of_pairs @ np.square(common)
    of_differing = np.square(differing).sum(axis=0) / (n - signs.shape[1])
    first, second = readout[:, :n], readout[:, n:]
    return np.outer(np.square(first + second).sum(axis=1), of_common) + np.outer(
        np.square(first - second).sum(axis=1), of_differing
    )
