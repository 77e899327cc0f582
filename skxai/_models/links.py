"""Between a classifier's logits, probabilities and log-odds."""

import numpy as np
from scipy.special import softmax

from .._utils.typing import Array


def are_probabilities(outputs: Array) -> bool:
    """Tell whether each row is a distribution over the columns."""
    if outputs.ndim != 2:
        return False
    sums = np.einsum("rc->r", outputs)  # several times as fast as `sum` on short rows
    return bool(outputs.min() >= 0 and abs(sums - 1).max() < 1e-2)


def log_odds(logits: Array, targets: Array) -> Array:
    """Return log(p / (1 - p)) of each row's target under a softmax."""
    if logits.shape[1] == 2:
        return (logits[:, 1] - logits[:, 0]) * (2 * targets - 1)
    others = np.where(np.arange(logits.shape[1]) == targets[:, None], -np.inf, logits)
    # As logsumexp, which takes several times as long.
    top = np.nan_to_num(others.max(axis=1), neginf=0)
    with np.errstate(divide="ignore"):
        rest = top + np.log(np.einsum("rc->r", np.exp(others - top[:, None])))
    return logits[np.arange(len(targets)), targets] - rest


def log_odds_gradient(logits: Array, targets: Array) -> Array:
    """Return the gradient of `log_odds` by the logits."""
    chosen = np.arange(logits.shape[1]) == targets[:, None]
    return chosen - softmax(np.where(chosen, -np.inf, logits), axis=1)


def softmax_pullback(proba: Array, weights: Array) -> Array:
    """Turn weights on a softmax's probabilities into weights on its logits."""
    weighted = proba * weights
    return weighted - proba * np.einsum("rc->r", weighted)[:, None]


def other_classes(proba: Array, targets: Array) -> Array:
    """Return 1 - p(target), as a sum that does not round to 0 for confident rows."""
    is_other = targets[:, None] != np.arange(proba.shape[1])
    return (proba * is_other).sum(axis=1, dtype=np.float64)


def per_class(decision: Array) -> Array:
    """Give a binary model's one decision value a column of zeros for class 0."""
    decision = decision.reshape(len(decision), -1)
    if decision.shape[1] > 1:
        return decision
    return np.hstack([np.zeros_like(decision), decision])


def as_predictions(response: Array, method: str) -> Array:
    """Turn the columns that a `method` gave into logits, or a regressor's values."""
    if method == "predict_proba":
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(response, 0))
    return response[:, 0] if method == "predict" else per_class(response)


def vote_logits(shares: Array) -> Array:
    """Return logits for a forest's votes, among which a share of 0 is no certainty."""
    return np.log(shares + 0.02 / shares.shape[1])


def normalised(proba: Array) -> Array:
    """Turn one-vs-rest probabilities, or the positive class's, into distributions."""
    if proba.shape[1] == 1:
        return np.hstack([1 - proba, proba])
    total = np.einsum("rc->r", proba)[:, None]
    uniform = np.full_like(proba, 1 / proba.shape[1])
    return np.divide(proba, total, out=uniform, where=total > 0)


def misfits(outputs: Array, targets: Array) -> Array:
    """Return minus the targets' log-odds, or a single column's squared errors."""
    if outputs.shape[1] == 1:
        return np.square(outputs[:, 0] - targets)
    return -log_odds(outputs, targets)
