"""Which class labels are wrong, given logits that never saw them.

The true class has the probabilities q = softmax(Σ τ z + b), for one or more *views* z
of held-out logits. The label is a noisy copy of it, by a transition matrix T:

    P(label k) = Σ_j q_j T_jk          P(wrong | label k) = 1 - q_k T_kk / P(label k)

τ, b and T are fitted by maximum a posteriori under three hypotheses: no noise, one rate
for all pairs of classes, and a rate for each pair. Their posteriors are averaged.
Noise shows as disagreement that persists where the model is surest. Overlap between
classes fades there, so it is not taken for noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import entr, softmax

from .._utils.typing import Array
from .posterior import Posterior

# The prior on T, in rows: right ones over all classes, and wrong ones for each rate.
_RIGHT_ROWS, _WRONG_ROWS = 10, 0.3
# What a hypothesis pays in log-likelihood, for one rate and for a rate per pair.
_EVEN_COST, _PAIRS_COST = 1.5, 0.5
# A model trained on noisy labels hedges by the noise rate, so "hedged classes" and
# "sharp classes with noise" fit about as well. This prior on τ prefers the second.
_SHARPNESS, _SHARPNESS_PER_ROW, _SHARP_ENOUGH = 8, 0.005, 10
# A rate for each pair is fitted up to this many classes.
_MAX_PAIRED_CLASSES = 200
# Beyond this many nats, a logit is trusted only on a log scale. Naive Bayes gives 100s.
_TRUSTED_NATS = 20


class _Fit(NamedTuple):
    """The parameters under one hypothesis. Arrays over rows are (classes, rows)."""

    link: Array
    #: The square roots of T_jk / T_jj, in which the curvature is about constant.
    roots: Array
    transitions: Array
    proba: Array
    log_prior: float


def class_posterior(views: Sequence[Array], targets: Array) -> Posterior:
    """Judge `targets` by some (rows, classes) views of held-out logits."""
    present, labels = np.unique(targets, return_inverse=True)
    if len(present) == 1:
        return Posterior(np.zeros(len(targets)), targets, 0)
    noise = _NoiseModel([view[:, present] for view in views], labels)
    wrong, skill = noise.posterior()
    probabilities = wrong.sum(axis=0).clip(0, 1)
    wrong[labels, np.arange(len(labels))] = -1
    return Posterior(probabilities, present[wrong.argmax(axis=0)], skill)


def _standardised(logits: Array) -> Array:
    """Return finite (classes, rows) logits, centred both ways and of unit spread."""
    z = np.array(logits.T, dtype=np.float64, order="C")
    if np.isneginf(z).any():
        # A probability of 0 says only that it is below the model's resolution.
        z = np.logaddexp(z, np.quantile(z[np.isfinite(z)], 0.05))
    z = np.arcsinh((z - z.max(axis=0)) / _TRUSTED_NATS)
    z -= z.mean(axis=0)
    z -= z.mean(axis=1, keepdims=True)
    return z / max(z.std(), 1e-12)


class _NoiseModel:
    """The likelihood of the labels, and its maximum under each hypothesis."""

    def __init__(self, views: Sequence[Array], labels: Array) -> None:
        self._views = np.array([_standardised(view).ravel() for view in views])
        self._labels, self._counts = labels, np.bincount(labels)
        self._is_off = 1 - np.eye(len(self._counts))
        # Left out, a row of a class of one or two has nothing to be recognised by. So
        # a few rows of such a class, and next to none of a large one, may lie anywhere.
        self._unseen = (4 / self._counts**2 / len(labels))[labels]

    def posterior(self) -> tuple[Array, float]:
        """Return each row's chance of being of each other class, and the skill."""
        n, n_views = len(self._labels), len(self._views)
        shares = self._counts / n
        start = np.r_[np.full(n_views, 2 / n_views), np.log(shares) / 2]
        clean = self._maximise(start, np.empty(0), 0)
        plain = np.log(self._explain(clean.proba, self._rates(clean))[1]).sum()
        skill = float(np.clip(1 + plain / (n * entr(shares).sum()), 0, 1))

        # Without skill there is nothing to sharpen.
        sharpness = skill * (_SHARPNESS + _SHARPNESS_PER_ROW * n)
        rate = np.array([0.05 / (len(shares) - 1)])
        even = self._maximise(clean.link, np.sqrt(rate), sharpness)
        found = [self._judge(even, self._rates(even), _EVEN_COST)]
        if len(shares) <= _MAX_PAIRED_CLASSES:
            roots = even.roots.repeat(len(shares) ** 2)
            pairs = self._maximise(even.link, roots, sharpness)
            counts = self._confusion(self._explain(pairs.proba, self._rates(pairs))[0])
            n_used = (self._is_off * counts / (counts + 1)).sum()
            # Among many pairs, some overlap will pass for noise by chance.
            cost = _PAIRS_COST + np.log(len(shares)) + n_used
            options = (
                self._judge(pairs, rates, cost)
                for rates in self._left_out_rates(pairs, even)
            )
            found.append(max(options, key=lambda option: option[0]))
        no_noise = plain + sharpness * _log_sharpness(clean.link[:n_views].sum())[0]
        weights = softmax([no_noise, *(score for score, _ in found)])[1:]
        wrong = sum(w * joint for w, (_, joint) in zip(weights, found, strict=True))
        return np.asarray(wrong), skill

    def _rates(self, fit: _Fit) -> Array:
        """Return each class's chance of being given each row's label."""
        return fit.transitions.take(self._labels, axis=1)

    def _explain(self, proba: Array, rates: Array) -> tuple[Array, Array]:
        """Return the posterior of each row's true class, and its label's likelihood."""
        joint = proba * rates
        likelihoods = joint.sum(axis=0) + self._unseen
        joint /= likelihoods
        return joint, likelihoods

    def _confusion(self, joint: Array) -> Array:
        return np.array([np.bincount(self._labels, own) for own in joint])

    def _judge(self, fit: _Fit, rates: Array, cost: float) -> tuple[float, Array]:
        """Return a hypothesis's log-evidence, and the posterior of other classes."""
        joint, likelihoods = self._explain(fit.proba, rates)
        joint[self._labels, np.arange(len(self._labels))] = 0
        return np.log(likelihoods).sum() + fit.log_prior - cost, joint

    def _left_out_rates(self, pairs: _Fit, even: _Fit) -> list[Array]:
        """Return rates counted without each row, and shrunk more or less to `even`'s.

        Among many classes, each stray row would otherwise vouch for its own pair.
        """
        joint = self._explain(pairs.proba, self._rates(pairs))[0]
        counts = self._confusion(joint) + self._prior_counts(len(self._counts) - 1)
        own = counts.take(self._labels, axis=1) - joint
        totals = counts.sum(axis=1, keepdims=True) - joint
        shared, size = self._rates(even), self._counts.mean()
        return [(own + k * shared) / (totals + k) for k in (0, size / 10, size)]

    def _prior_counts(self, n_shared: int) -> Array:
        """Return the prior's rows, where `n_shared` pairs share its wrong ones."""
        return np.where(
            self._is_off, _WRONG_ROWS / n_shared, _RIGHT_ROWS / len(self._counts)
        )

    def _maximise(self, link: Array, roots: Array, sharpness: float) -> _Fit:
        """Fit τ and b from `link`, and none, one or all of the rates from `roots`."""
        n, n_views, k = len(self._labels), len(self._views), len(self._counts)
        is_even = len(roots) == 1
        prior = self._prior_counts((k - 1) * (k if is_even else 1)) * bool(len(roots))
        # In units of their standard errors, the search takes a dozen steps.
        rows = [n * (k - 1)] if is_even else self._counts.repeat(k)[: len(roots)]
        units = np.r_[
            [4 / n**0.5] * n_views, 2 / self._counts**0.5, 0.5 / np.sqrt(rows)
        ]

        def unpack(scaled: Array) -> _Fit:
            values = scaled * units
            link, roots = values[: n_views + k], values[n_views + k :]
            proba = (link[:n_views] @ self._views).reshape(k, n) + link[n_views:, None]
            proba -= proba.max(axis=0)
            np.exp(proba, out=proba)
            proba /= proba.sum(axis=0)
            odds = np.resize(roots**2, (k, k)) * self._is_off + np.eye(k)
            log_prior = sharpness * _log_sharpness(link[:n_views].sum())[0]
            return _Fit(link, roots, odds / odds.sum(axis=1)[:, None], proba, log_prior)

        def loss(scaled: Array) -> tuple[float, Array]:
            fit = unpack(scaled)
            joint, likelihoods = self._explain(fit.proba, self._rates(fit))
            value = np.log(likelihoods).sum() + fit.log_prior
            by_roots = np.empty(0)
            if len(roots):
                value += (prior * np.log(fit.transitions)).sum()
                counts = self._confusion(joint) + prior
                counts -= counts.sum(axis=1, keepdims=True) * fit.transitions
                excess = (counts * self._is_off).reshape(len(roots), -1).sum(axis=1)
                by_roots = 2 * excess / fit.roots
            joint -= fit.proba * (1 - self._unseen / likelihoods)
            by_views = self._views @ joint.ravel()
            by_views += sharpness * _log_sharpness(fit.link[:n_views].sum())[1]
            slopes = np.concatenate([by_views, joint.sum(axis=1), by_roots])
            return -value, -units * slopes

        # A view counts for its class, and no label is likelier than the true one.
        low = np.r_[np.zeros(n_views), np.full(k, -np.inf), np.full(len(roots), 1e-5)]
        high = np.r_[np.full(n_views + k, np.inf), np.ones(len(roots))]
        best = minimize(
            loss,
            np.r_[link, roots] / units,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(low / units, high / units),
            options={"gtol": 0.03, "ftol": 1e-7, "maxiter": 200},
        )
        return unpack(best.x)


def _log_sharpness(total: float) -> tuple[float, float]:
    """Return the log prior of the summed τ, and its slope."""
    low, high = total + 1e-3, total + _SHARP_ENOUGH
    return np.log(low / high), 1 / low - 1 / high
