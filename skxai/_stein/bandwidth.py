"""The bandwidth that ``gamma="auto"`` stands for."""

from collections.abc import Callable

import numpy as np

from .._kernels import Cloud, distances_between, median_squared_distance
from .._utils.rows import spaced
from .._utils.typing import Array, Matrix
from .kernel import Scored, SteinKernel
from .neighbors import neighbor_votes

_SAMPLE_ROWS = 500
# Bounds on gamma times the median squared distance, and the factor between them.
# `benchmarks/stein.py --only bandwidth` compares the rule with fixed multiples.
_WIDEST, _NARROWEST, _FACTOR = 0.1, 16.0, 4.0
# Above this share of misclassified rows, the kernel narrows by the first of these
# factors that leaves at most this share of all rows outscored as their own queries.
_MANY_ERRORS, _NARROWING, _MOST_LOST = 0.2, (1, 1.4, 2, 2.8), 0.015
_QUERIES, _RIVALS = 200, 5000
# Between these ratios of the model's skill to the neighbours', it stops being widened.
_SKILL_RATIOS = 0.45, 0.75


def auto_gamma(
    rows: Scored,
    steepness: Array,
    proba: Array,
    targets: Array,
    as_queries: Callable[[Array], Scored],
) -> float:
    """Return a gamma at which both distance and the model shape the ranking.

    Near a query the kernel is about ``(1 - gamma r²)(2 gamma D + s.s')``. Distance
    moves it by ``gamma² D r²``, and the model by the mean square of the part of s
    that varies within a class: the squared gradients, `steepness`, and the errors
    of `proba`. This gamma keeps the two in proportion. A fixed multiple of 1 / r²
    does not: in thousands of dimensions it leaves plain nearest neighbours.

    A misclassified row pulls against its look-alikes, so where there are many, it can
    take a narrower kernel to find them. `as_queries` gives training rows under their
    predicted class, with which to try that.

    A narrow kernel would hide a broken model behind plausible neighbours. So it widens
    when the model ranks the classes far worse than the neighbours do, which neither
    class weights nor calibration affect.
    """
    z = rows.z
    sample, width = z[spaced(z.shape[0], _SAMPLE_ROWS)], z.shape[1]
    distances = distances_between(sample)
    median = median_squared_distance(distances)
    residuals = proba.astype(np.float64)
    residuals[np.arange(len(targets)), targets] -= 1
    variation = steepness.mean() + np.square(residuals).sum(axis=1).mean()
    multiple = _FACTOR * np.sqrt(variation * median / width)
    trust = _trust(z, proba, targets)
    wrong = np.flatnonzero(proba.argmax(axis=1) != targets)
    if trust and len(wrong) > _MANY_ERRORS * len(targets):
        multiple *= _narrowing(rows, wrong, as_queries, multiple / median)

    # Beyond r² = D / (2 gamma) the kernel is negative, and a row supports nothing.
    nearest = np.where(distances > 0, distances, np.inf).min(axis=1)
    reach = np.quantile(nearest, 0.9, method="lower")
    multiple = max(min(multiple, _NARROWEST, median * width / (4 * reach)), _WIDEST)
    return float(multiple**trust * _WIDEST ** (1 - trust) / median)


def _narrowing(
    rows: Scored, wrong: Array, as_queries: Callable[[Array], Scored], gamma: float
) -> float:
    """Return the factor on `gamma` at which the `wrong` rows explain themselves."""
    n = rows.z.shape[0]
    asked = wrong[spaced(len(wrong), _QUERIES)]
    kept = np.union1d(asked, spaced(n, _RIVALS))
    queries = as_queries(asked)
    rivals = Scored(*(None if part is None else part[kept] for part in rows))  # type: ignore[arg-type]
    for factor in _NARROWING[:-1]:
        kernel = SteinKernel("rbf", factor * gamma)
        scores = kernel(kernel.points(*queries), kernel.points(*rivals))
        own = scores[np.arange(len(asked)), kept.searchsorted(asked)]
        is_lost = own < 0.999 * scores.max(axis=1)
        if is_lost.mean() * len(wrong) <= _MOST_LOST * n:
            return factor
    return _NARROWING[-1]


def _trust(z: Matrix, proba: Array, targets: Array) -> float:
    """Return 1 for a model that has learned about what there is to learn, down to 0."""
    rng, classes = np.random.default_rng(0), np.unique(targets)
    if len(classes) < 2:
        return 1.0
    each = max(_SAMPLE_ROWS // len(classes), 4)
    rows = np.concatenate(
        [
            rng.permutation(np.flatnonzero(targets == target))[:each]
            for target in rng.permutation(classes)[:_SAMPLE_ROWS]
        ]
    )
    proba, targets = proba[rows], targets[rows]
    if _skill(proba, targets) >= _SKILL_RATIOS[1]:
        return 1.0
    points, n_classes = Cloud.of(z[rows]), proba.shape[1]
    votes = neighbor_votes(points, targets, np.arange(len(rows)), n_classes)
    # Probabilities that round to 0 and 1 rank nothing, so compare decisions as well.
    decisions = (
        np.arange(n_classes) == p.argmax(axis=1)[:, None] for p in (proba, votes)
    )
    ratio = max(
        _skill(own, targets) / max(_skill(theirs, targets), 0.05)
        for own, theirs in ((proba, votes), tuple(decisions))
    )
    return float(np.interp(ratio, _SKILL_RATIOS, (0, 1)))


def _skill(scores: Array, targets: Array) -> float:
    """Return 2 AUC - 1, as a mean over each class against the rest."""
    skills = []
    for target in np.unique(targets):
        own, others = (
            scores[targets == target, target],
            scores[targets != target, target],
        )
        others.sort()
        wins = others.searchsorted(own) + others.searchsorted(own, side="right")
        skills.append(wins.sum() / (len(own) * len(others)) - 1)
    return float(np.mean(skills))
