"""Which of a regressor's labels are wrong, given predictions that never saw them.

A right label is μ + s·e. The location μ and the log scale are linear in the views, in
splines of them and in what a forest finds of the residuals in the columns. The error e
follows a two-piece generalised t distribution, whose density falls as

    (1 + |e / c|^p / df)^(-(df + 1) / p),      c = exp(±skew) on either side,

and so spans normal, Laplace, exponential and Cauchy noise. A wrong label is another
row's, or anywhere in the labels' range, or some multiple of s away. The fits with and
without wrong labels are averaged by their evidence.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import betaln, digamma, expit
from scipy.stats import rankdata

from .._utils.typing import Array
from .classes import class_posterior
from .posterior import Posterior

#: Returns each row's mean of some values over about this many other rows like it.
Smoother = Callable[[Array, int], Array]

# What the hypothesis of wrong labels pays in log-likelihood, at all and for each. Some
# misfit of the tails is certain, and would be worth more the more rows there are.
_COST, _COST_PER_ROW = 3, 0.12
# How far off a wrong label may be: medians in units of s, with spreads of the log.
_DISTANCES = (7, 0.3), (15, 0.5), (60, 1)
_MAX_ODDS = 0.3
# A value far commoner than any other, such as no claim or a cap, is judged as a class:
# always from the first share of the rows, and from the second if it can be predicted.
# Below that it may well be a code for a missing label.
_COMMON_SPIKE, _RARE_SPIKE, _SPIKE_SKILL = 0.25, 0.03, 0.15
_MIN_ROWS, _ROWS_PER_KNOT, _MAX_KNOTS = 10, 150, 6


def value_posterior(views: Sequence[Array], y: Array, smooth: Smoother) -> Posterior:
    """Judge `y` by some views of held-out predictions."""
    values, counts = np.unique(y, return_counts=True)
    *_, second, most = np.sort(np.r_[1, counts])
    mode, everyone = values[counts.argmax()], np.ones(len(y), dtype=bool)
    if most < max(3 * second, _RARE_SPIKE * len(y)):
        return _among(views, y, smooth, everyone)
    is_mode = y == mode
    shares = smooth(is_mode.astype(np.float64), 3).clip(0, 1)
    logits = np.log(np.c_[1 - shares, shares] + 0.01)
    kinds = class_posterior([logits], is_mode.astype(np.intp))
    if most < _COMMON_SPIKE * len(y) and kinds.skill < _SPIKE_SKILL:
        return _among(views, y, smooth, everyone)
    found = _among(views, y, smooth, ~is_mode)
    is_lost = ~is_mode & (kinds.probabilities > found.probabilities)
    return Posterior(
        1 - (1 - kinds.probabilities) * (1 - found.probabilities),
        np.where(is_lost, mode, found.suggested),
        max(found.skill, kinds.skill),
    )


def _among(
    views: Sequence[Array], y: Array, smooth: Smoother, rows: Array
) -> Posterior:
    if rows.sum() < _MIN_ROWS or not np.ptp(y):
        return Posterior(np.zeros(len(y)), np.mean(views, axis=0), 0)
    return _Residuals(views, y, smooth, rows).posterior()


def _resolution(y: Array) -> float:
    """Return the step to which most labels are rounded, as counts and ratings are."""
    values, counts = np.unique(y, return_counts=True)
    repeated = values[counts > 1]
    if len(repeated) < 2 or counts[counts > 1].sum() < len(y) / 2:
        return 0
    return float(np.sort(abs(repeated - values[counts.argmax()]))[1])


def _splines(values: Array, n_knots: int) -> Array:
    """Return hat functions of the values' ranks, which sum to 1."""
    places = rankdata(values) / len(values) * (n_knots - 1)
    return np.maximum(1 - abs(places[:, None] - np.arange(n_knots)), 0)


def _whitened(columns: Array, rows: Array) -> Array:
    """Return combinations of `columns` that are orthonormal over `rows`."""
    columns = columns / np.maximum(np.linalg.norm(columns[rows], axis=0), 1e-300)
    _, sizes, axes = np.linalg.svd(columns[rows], full_matrices=False)
    kept = sizes > 1e-6 * sizes[0]
    return columns @ (axes[kept].T / sizes[kept])


def _marginal_density(y: Array, resolution: float) -> Array:
    """Estimate the labels' density at each of them, from its neighbours in order."""
    ordered, reach = np.sort(y), int(len(y) ** 0.5)
    low = np.maximum(ordered.searchsorted(y, "left") - reach, 0)
    high = np.minimum(ordered.searchsorted(y, "right") + reach, len(y) - 1)
    return (high - low) / len(y) / np.maximum(ordered[high] - ordered[low], resolution)


class _Residuals:
    """The likelihood of the labels in `rows`, with and without wrong ones."""

    def __init__(
        self, views: Sequence[Array], y: Array, smooth: Smoother, rows: Array
    ) -> None:
        # Rounded labels have no density, until each is spread over its step.
        step = _resolution(y[rows])
        y = y + step * np.random.default_rng(0).uniform(-0.5, 0.5, len(y))
        self._rows, self._y = rows, y
        # Where predictions are exact, this keeps the scale from falling to 0.
        spread = np.median(abs(y - np.median(y[rows]))[rows]) or np.ptp(y)
        self._floor = 1e-3 * spread

        centre = min(views, key=lambda view: np.median(abs(y - view)[rows]))
        self._centre = centre = centre + np.median((y - centre)[rows])
        sizes = np.log(np.hypot(y - centre, self._floor))
        sizes = np.where(rows, sizes, np.median(sizes[rows]))
        sizes = smooth(sizes, 20)
        self._unit = unit = 1.9 * np.exp(sizes)  # the sd, were the noise normal
        missed = smooth((y - centre).clip(-3 * unit, 3 * unit) * rows, 5)
        n_knots = int(np.clip(rows.sum() // _ROWS_PER_KNOT, 2, _MAX_KNOTS))
        splines = _splines(centre, n_knots)
        shifts = np.column_stack([*(v - v.mean() for v in views), missed, splines])
        self._shifts = _whitened(shifts / unit[:, None], rows) * unit[:, None]
        self._scales = _whitened(np.c_[splines, sizes], rows)
        self._anywhere = np.array(
            [_marginal_density(y, self._floor), np.full(len(y), 1 / np.ptp(y))]
        )

    def posterior(self) -> Posterior:
        """Fit both hypotheses, and average them."""
        start = np.r_[
            np.zeros(self._shifts.shape[1] + self._scales.shape[1]), 2, 0.7, 0
        ]
        clean, plain, _ = self._maximise(start, np.empty((0, len(self._y))))
        location, log_scale = self._place(clean)
        distance = np.hypot(self._y - location, self._floor)
        near = [
            np.exp(-np.square((np.log(distance / median) - log_scale) / spread) / 2)
            / (2 * distance * spread * np.sqrt(2 * np.pi))
            for median, spread in _DISTANCES
        ]
        clean[-3:] = start[-3:]  # or the tails would keep the wrong labels
        best, noisy, wrong = self._maximise(clean, np.vstack([self._anywhere, near]))
        weight = expit(noisy - plain - _COST)
        probabilities = np.zeros(len(self._y))
        probabilities[self._rows] = weight * wrong
        location += weight * (self._place(best)[0] - location)
        y = self._y[self._rows]
        left = np.median(distance[self._rows])
        spread = np.median(np.hypot(y - np.median(y), self._floor))
        return Posterior(probabilities, location, max(1 - left / spread, 0))

    def _place(self, theta: Array) -> tuple[Array, Array]:
        """Return every row's location and log scale."""
        shifts, scales = np.split(theta[:-3], [self._shifts.shape[1]])
        location = self._centre + self._shifts @ shifts
        return location, np.log(self._unit) + self._scales @ scales

    def _right(self, theta: Array) -> tuple[Array, Array]:
        """Return the log density of right labels, and its slopes.

        They are by the location, the log scale, log df, log p and the skew.
        """
        location, log_scale = self._place(theta)
        (df, p), skew = np.exp(theta[-3:-1]), theta[-1]
        residuals = self._y - location
        distance = np.hypot(residuals, self._floor)
        side = residuals / distance
        log_size = np.log(distance) - log_scale - skew * side
        excess = p * log_size - np.log(df)
        fall, slope = np.logaddexp(0, excess) / p, -(df + 1) * expit(excess)
        area = np.log(2 * np.cosh(skew) * df ** (1 / p) / p) + betaln(1 / p, df / p)
        first, second = digamma(np.array([1, df]) / p) - digamma((df + 1) / p)
        slopes = [
            -slope * (side - skew * (1 - side**2)) / distance,
            -slope - 1,
            -df * fall - (slope + 1 + df * second) / p,
            (df + 1) * fall
            + slope * log_size
            + 1
            + (np.log(df) + first + df * second) / p,
            -slope * side - np.tanh(skew),
        ]
        return -(df + 1) * fall - log_scale - area, np.array(slopes)

    def _maximise(self, theta: Array, wrong: Array) -> tuple[Array, float, Array]:
        """Fit a mixture with these (kinds, rows) densities of wrong labels.

        Return the right labels' parameters, the log-evidence and the posteriors.
        """
        rows, size = self._rows, len(theta)
        n, wrong = rows.sum(), wrong[:, rows]
        cost = _COST_PER_ROW * n
        # In units of their standard errors. The mixture's weights are squared.
        units = np.r_[np.ones(size - 3), np.r_[6, 3, 1, [0.5] * len(wrong)] / n**0.5]

        def evaluate(scaled: Array) -> tuple[float, Array, Array]:
            theta, roots = np.split(scaled * units, [size])
            log_right, slopes = self._right(theta)
            odds = 1 + roots @ roots
            with np.errstate(divide="ignore"):
                logs = np.logaddexp(log_right[rows], np.log(roots**2 @ wrong))
            is_right = np.zeros(len(rows))
            is_right[rows] = np.exp(log_right[rows] - logs)
            slopes *= is_right
            by_wrong = wrong @ np.exp(-np.maximum(logs, -600))
            gradient = np.r_[
                slopes[0] @ self._shifts,
                slopes[1] @ self._scales,
                slopes[2:].sum(axis=1),
                2 * roots * (by_wrong - n / odds - cost),
            ]
            value = logs.sum() - n * np.log(odds) - cost * (odds - 1)
            return value, units * gradient, 1 - is_right[rows]

        def loss(scaled: Array) -> tuple[float, Array]:
            value, gradient, _ = evaluate(scaled)
            return -value, -gradient

        free = np.full(size - 3, 30 * n**0.5)
        low = np.r_[-free, 0, 0, -3, [1e-6] * len(wrong)]
        high = np.r_[free, np.log(200), np.log(2.5), 3, [_MAX_ODDS**0.5] * len(wrong)]
        best = minimize(
            loss,
            np.r_[theta, [0.1] * len(wrong)] / units,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(low / units, high / units),
            options={"gtol": 0.02, "ftol": 1e-9, "maxiter": 200},
        ).x
        value, _, posteriors = evaluate(best)
        return (best * units)[:size], value, posteriors
