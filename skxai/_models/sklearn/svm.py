"""The gradients of libsvm's classifiers, in closed form.

Each pair of classes has a margin: a sum over both classes' support vectors of a dual
coefficient times the kernel. scikit-learn turns the margins into votes, with a bounded
term that breaks ties, or couples a sigmoid of each into probabilities.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.svm import SVC, NuSVC

from ..._kernels import Cloud, inner
from ..._utils.rows import dense
from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..base import Model
from ..gradients.base import Response
from ..links import normalised

#: Turns weights on some values into weights on the margins behind them.
_Backward = Callable[[Array], Array]


def coupled(slopes: Array, shifts: Array, n_classes: int, outputs: Array) -> Array:
    """Return libsvm's probabilities, from a sigmoid for each pair (Wu et al. 2004)."""
    return _coupling(slopes, shifts, n_classes, outputs)[0]


def _coupling(
    slopes: Array, shifts: Array, n_classes: int, margins: Array
) -> tuple[Array, _Backward]:
    # scikit-learn turns the sign of a binary decision value.
    slopes = slopes if n_classes == 2 else -slopes
    wins = expit(slopes * margins - shifts).clip(1e-7, 1 - 1e-7)
    by_margins = slopes * wins * (1 - wins)
    if n_classes == 2:
        return np.hstack([wins, 1 - wins]), lambda w: -np.diff(w) * by_margins
    losses = np.zeros((len(margins), n_classes, n_classes))
    i, j = np.triu_indices(n_classes, 1)
    losses[:, i, j], losses[:, j, i] = 1 - wins, wins
    cost = np.square(losses).sum(axis=2)[..., None] * np.eye(n_classes)
    cost += 1 - losses * losses.swapaxes(1, 2)
    u = np.linalg.solve(cost, np.ones((1, n_classes, 1)))[..., 0]
    proba = normalised(u)

    def backward(weights: Array) -> Array:
        # The cost is a sum over pairs of ((1 - wins) u_i - wins u_j)².
        by_u = weights - (weights * proba).sum(axis=1, keepdims=True)
        by_u /= u.sum(axis=1, keepdims=True)
        v = np.linalg.solve(cost, by_u[..., None])[..., 0]
        sum_u, sum_v = u[:, i] + u[:, j], v[:, i] + v[:, j]
        by_wins = sum_v * u[:, i] + sum_u * v[:, i] - 2 * wins * sum_u * sum_v
        return by_wins * by_margins

    return proba, backward


def _votes(n_classes: int, margins: Array) -> tuple[Array, _Backward]:
    if n_classes == 2:
        return margins, lambda weights: weights
    first, second = (np.eye(n_classes)[k] for k in np.triu_indices(n_classes, 1))
    signs = first - second
    votes, leads = (margins >= 0) @ signs + second.sum(axis=0), margins @ signs
    room = 1 + np.abs(leads)
    return votes + leads / (3 * room), lambda w: w / (3 * room**2) @ signs.T


class SupportVectorGradients:
    """Differentiates an `SVC` or `NuSVC` with a built-in kernel."""

    def __init__(self, model: Model) -> None:
        self._model, svm = model, model.estimator
        self._n_classes = n = len(svm.classes_)
        vectors = svm.support_vectors_
        if svm.kernel == "precomputed":  # which is linear in the columns that it picks
            vectors = sparse.eye_array(svm.shape_fit_[0], format="csr")[svm.support_]
        self._dual, self._vectors = dense(svm.dual_coef_), Cloud.of(vectors)
        self._classes = [
            slice(*ends) for ends in pairwise([0, *svm.n_support_.cumsum()])
        ]
        # A class's vectors have one row of coefficients for each other class.
        pairs = np.zeros((n, n), np.intp)
        pairs[np.triu_indices(n, 1)] = np.arange(n * (n - 1) // 2)
        self._pairs = (pairs + pairs.T)[~np.eye(n, dtype=bool)].reshape(n, -1)

    def _kernel(self, X: Matrix) -> tuple[Array, Array | float]:
        """Return the kernel, and its derivative by the dot product."""
        svm = self._model.estimator
        gamma = svm._gamma
        if svm.kernel == "rbf":
            values = np.exp(-gamma * Cloud.of(X).distances(self._vectors))
            return values, 2 * gamma * values
        products = inner(X, self._vectors.X)
        if svm.kernel in ("linear", "precomputed"):
            return products, 1
        products = gamma * products + svm.coef0
        if svm.kernel == "sigmoid":
            values = np.tanh(products)
            return values, gamma * (1 - np.square(values))
        lower = products ** max(svm.degree - 1, 0)
        return lower * products if svm.degree else lower, gamma * svm.degree * lower

    def respond(self, inputs: Rows, method: str) -> Response:
        svm, X = self._model.estimator, self._model.numeric(inputs).astype(np.float64)
        kernel, steepness = self._kernel(X)
        margins = np.tile(svm.intercept_, (len(kernel), 1))
        for own, pairs in zip(self._classes, self._pairs, strict=True):
            margins[:, pairs] += kernel[:, own] @ self._dual[:, own].T
        response, backward = (
            _coupling(svm._probA, svm._probB, self._n_classes, margins)
            if method == "predict_proba"
            else _votes(self._n_classes, margins)
        )

        def pullback(weights: Array, basis: Array | None) -> Array:
            by_margins = backward(weights)
            by_class = zip(self._classes, self._pairs, strict=True)
            pulls = np.hstack(
                [by_margins[:, p] @ self._dual[:, own] for own, p in by_class]
            )
            pulls *= steepness
            slopes = pulls @ _along(self._vectors.X, basis)
            if svm.kernel == "rbf":
                slopes -= pulls.sum(axis=1, keepdims=True) * dense(_along(X, basis))
            return slopes

        return Response(response, response, pullback)


def _along(X: Matrix, basis: Array | None) -> Matrix:
    return X if basis is None else X @ basis


class SupportVectorClassifier(Model):
    """The adapter for `NuSVC`, and the part of `SVC`'s that the two share."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, NuSVC)

    def derivatives(self) -> SupportVectorGradients | None:
        svm = self.estimator
        is_known = isinstance(svm, SVC | NuSVC) and not callable(svm.kernel)
        return SupportVectorGradients(self) if is_known else None
