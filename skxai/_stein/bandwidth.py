"""The bandwidth that ``gamma="auto"`` stands for."""

import numpy as np

from .._kernels import median_squared_distance
from .._utils.rows import spaced
from .._utils.typing import Array, Matrix

_SAMPLE_ROWS = 500
# Bounds on gamma times the median squared distance, and the factor between them.
# `benchmarks/stein.py --only bandwidth` compares the rule with fixed multiples.
_WIDEST, _NARROWEST, _FACTOR = 0.1, 16.0, 4.0


def auto_gamma(z: Matrix, steepness: Array, proba: Array, targets: Array) -> float:
    """Return a gamma at which both distance and the model shape the ranking.

    Near a query the kernel is about ``(1 - gamma r²)(2 gamma D + s.s')``. Distance
    moves it by ``gamma² D r²``, and the model by the mean square of the part of s
    that varies within a class: the squared gradients, `steepness`, and the errors
    of `proba`. This gamma keeps the two in proportion. A fixed multiple of 1 / r²
    does not: in thousands of dimensions it leaves plain nearest neighbours.

    A poor model has large gradients too, and a narrow kernel would hide it behind
    plausible neighbours. So the kernel widens as the Brier skill falls below a half.
    """
    truth = np.eye(proba.shape[1])[targets]
    error = np.square(proba - truth).sum(axis=1).mean()
    skill = 1 - error / max(truth.var(axis=0).sum(), 1e-12)
    median = median_squared_distance(z[spaced(z.shape[0], _SAMPLE_ROWS)])
    balanced = np.sqrt((steepness.mean() + error) * median / z.shape[1])
    multiple = _FACTOR * balanced * min(1, 2 * skill)
    return float(np.clip(multiple, _WIDEST, _NARROWEST) / median)
