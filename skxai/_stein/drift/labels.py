"""How labels depart from class probabilities, and a probe that supplies held-out ones.

With residuals r = onehot(y) - p, the mean of k(x, x') r.r' over pairs is zero when
labels follow p (Widmann, Lindsten and Zachariah, 2019). Its features are r times the
kernel's. Beside them stand two numbers that wrong labels move in one direction,
wherever they lie: the probability of the label, and a likelihood ratio for flips.
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression

from ..._utils.blocks import runs
from ..._utils.typing import Array, Matrix
from .permutation import Draws, cells, pvalue, standardised, strata

# The share of flipped labels against which the likelihood ratio is most powerful.
_FLIPPED = 0.05
_MAX_CODES, _BLOCK_ROWS = 10, 1024
# A stratum holds up to about this many rows of the smaller side.
_STRATUM_SIDE = 16


class Probe:
    """A classifier that is quick to train on any rows: a linear model and a forest."""

    def __init__(
        self, points: Matrix, targets: Array, n_classes: int, seed: int
    ) -> None:
        self._n_classes, self._classes = n_classes, np.unique(targets)
        self._models = []
        if len(self._classes) > 1 and points.shape[1]:
            self._models = [
                LogisticRegression(max_iter=50),
                ExtraTreesClassifier(50, min_samples_split=10, random_state=seed),
            ]
        # A rough fit only costs power.
        with warnings.catch_warnings(action="ignore"):
            for model in self._models:
                model.fit(points, targets)

    def __call__(self, points: Matrix) -> Array:
        proba = np.zeros((points.shape[0], self._n_classes))
        logits = np.zeros((len(proba), len(self._classes)))
        for model in self._models:
            logits += np.log(model.predict_proba(points) + 1e-3) / len(self._models)
        proba[:, self._classes] = softmax(logits, axis=1)
        return proba


def _codes(n_classes: int) -> Array:
    """Return a vector for each class: one-hot, or a random projection of that."""
    if n_classes == 2:
        return np.array([[0], [2**0.5]], np.float32)
    if n_classes <= _MAX_CODES:
        return np.eye(n_classes, dtype=np.float32)
    signs = np.random.default_rng(0).choice([-1, 1], (n_classes, _MAX_CODES))
    return (signs / _MAX_CODES**0.5).astype(np.float32)


def _centred(proba: Array) -> list[Array]:
    """Return the (rows, classes) values that each label would give, less their mean."""
    others = (1 - proba) / max(proba.shape[1] - 1, 1)
    ratio = np.log1p(_FLIPPED * (others / np.maximum(proba, 1e-3 * others + 1e-12) - 1))
    return [v - (proba * v).sum(axis=1, keepdims=True) for v in (ratio, proba)]


class Labelled(NamedTuple):
    """Reference rows and then new ones, with probabilities that are fresh for both."""

    proba: Array
    targets: Array
    #: A kernel's features.
    basis: Array
    hashes: Array
    is_new: Array
    #: Whether the probe was trained on an equal row.
    is_seen: Array

    def _families(self, rows: Array) -> list[Array]:
        """Return the likelihood ratio, the label's probability, r, and r by `basis`."""
        proba, targets = self.proba[rows], self.targets[rows]
        numbers = [np.take_along_axis(v, targets[:, None], 1) for v in _centred(proba)]
        codes = _codes(proba.shape[1])
        residuals = codes[targets] - (proba @ codes).astype(np.float32)
        local = residuals[:, :, None] * self.basis[rows, None]
        return [*numbers, residuals, local.reshape(len(rows), -1)]

    def _by_seen(self, rows: Array) -> list[Array]:
        return [rows[self.is_seen[rows] == seen] for seen in (False, True)]

    def reference_pvalue(self, rows: Array, draws: Draws) -> float:
        """Test whether the new labels among `rows` are like the reference's.

        Rows swap with others that are near and rated alike, so that a mere change in
        the mix of rows is not blamed on the labels.
        """
        share, codes = self.is_new[rows].mean(), _codes(self.proba.shape[1])
        size = int(min(_STRATUM_SIDE / min(share, 1 - share), _BLOCK_ROWS))
        points = np.hstack([self.proba @ codes, self.basis], dtype=np.float32)
        parts = self._by_seen(draws.rng.permutation(rows))
        groups = [group for part in parts for group in cells(points, part, size)]
        sums = draws.sums(self._families, groups, self.is_new, "labels")
        # Labels that are easier to predict than the reference's are no fault.
        worse = np.maximum([sums[0].totals[:, 0], -sums[1].totals[:, 0]], 0)
        return pvalue(standardised([*worse, *(s.norms() for s in sums[2:])]), share)

    def model_pvalue(self, rows: Array, proba: Array, draws: Draws) -> float:
        """Test whether the new labels among `rows` follow the model's `proba`."""
        rows = rows[self.is_new[rows]]
        proba = proba[rows - (~self.is_new).sum()]
        sums = _redrawn_sums(proba, self.targets[rows], self.basis[rows], draws)
        return pvalue(standardised(np.linalg.norm(each, axis=1) for each in sums))

    def discrepancy(self, order: Array, draws: Draws) -> float:
        """Estimate the squared MMD of the residuals, from their bounded features."""
        groups = [g for part in self._by_seen(order) for g in strata(part, _BLOCK_ROWS)]
        return draws.squared_distance(
            lambda rows: self._families(rows)[1::2], groups, self.is_new
        )


def _redrawn_sums(
    proba: Array, targets: Array, basis: Array, draws: Draws
) -> list[Array]:
    """Sum the four families over these labels, and over labels drawn from `proba`."""
    codes = _codes(proba.shape[1])
    numbers = np.zeros((2, 1 + draws.count, 1))
    local = np.zeros((codes.shape[1], 1 + draws.count, 1 + basis.shape[1]))
    for rows in runs(len(targets), _BLOCK_ROWS):
        p = proba[rows] / proba[rows].sum(axis=1, keepdims=True, dtype=np.float64)
        drawn = [
            edges.searchsorted(draws.rng.random(draws.count), side="right")
            for edges in p.cumsum(axis=1)[:, :-1]
        ]
        labels = np.column_stack([targets[rows], drawn])
        for total, values in zip(numbers, _centred(p), strict=True):
            total[:, 0] += np.take_along_axis(values, labels, axis=1).sum(axis=0)
        features = np.column_stack([np.ones(len(p), np.float32), basis[rows]])
        for total, code in zip(local, codes.T, strict=True):
            total += code[labels].T @ features - (p @ code) @ features
    by_draw = local.swapaxes(0, 1)
    return [*numbers, by_draw[..., 0], by_draw[..., 1:].reshape(len(by_draw), -1)]
