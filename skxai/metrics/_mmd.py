"""The maximum mean discrepancy between two sets of rows."""

from numbers import Real

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import check_pairwise_arrays

from .._kernels import KERNELS, Cloud, make_kernel
from .._utils.sklearn_private import (
    Interval,
    StrOptions,
    check_sample_weight,
    validate_params,
)
from .._utils.tables import check_same_columns
from .._utils.typing import Rows


@validate_params(
    {
        "kernel": [StrOptions(KERNELS)],
        "gamma": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
    },
    prefer_skip_nested_validation=True,
)
def mmd(
    X: Rows,
    Y: Rows,
    *,
    weights: Rows = None,
    kernel: str = "rbf",
    gamma: float | str = "auto",
) -> float:
    """Return the maximum mean discrepancy between data `X` and a summary `Y`.

    It is the distance between their mean kernel embeddings, not squared. Compare it
    only under one kernel. It takes quadratic time, and no quadratic memory.

    Parameters
    ----------
    X, Y : array-like or sparse matrix of shape (n_rows, n_features)
        The two sets of rows.
    weights : array-like of shape (n_rows_Y,), optional
        The weights of the rows of `Y`. They are scaled to sum to 1.
    kernel : {"rbf", "imq", "linear"}, default="rbf"
        The kernel.
    gamma : float or "auto", default="auto"
        Its inverse squared bandwidth. ``"auto"`` depends on `X` alone.

    Returns
    -------
    float

    Examples
    --------
    >>> from skxai.metrics import mmd
    >>> mmd([[0], [2]], [[4]], kernel="linear")
    3.0
    """
    check_same_columns(X, Y, "X and Y")
    X, Y = check_pairwise_arrays(X, Y, dtype=np.float64)
    weights = check_sample_weight(weights, Y, dtype=np.float64)
    if weights.sum() <= 0:
        raise ValueError("weights must have a positive sum.")
    if not (sparse.issparse(X) or sparse.issparse(Y)):
        X, Y = X - X[0], Y - X[0]
    k, a, b = make_kernel(kernel, gamma, X), Cloud.of(X), Cloud.of(Y)
    u, v = np.full(a.size, 1 / a.size), weights / weights.sum()
    square = u @ k.sums(a, u) - 2 * u @ k.times(a, b, v) + v @ k.sums(b, v)
    return float(np.sqrt(max(square, 0)))
