"""SVC, SVR and KernelRidge, as linear models on explicit features.

The fitted function lies in the span of the kernel at the rows that carry gradient.
A pivoted Cholesky factor of those rows' Gram matrix is an exact, finite feature map
for that span, so the mathematics of linear models applies unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpstrf
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import pairwise_kernels
from sklearn.svm import SVC, SVR

from ..._utils.rows import dense
from ..._utils.typing import Array, Estimator, Matrix
from ..copying import replaced
from ..losses import Hinge, Loss, Squared
from ..objective import ConvexModel, Objective, Subset, class_weights, one_vs_rest_codes
from ..training import Training
from .svm import SupportVectorClassifier, coupled

_MAX_LANDMARKS = 15_000

Kernel = Callable[[Matrix, Matrix], Array]


@dataclass(frozen=True)
class KernelFeatures:
    """Coordinates of the kernel's projection on the span of `landmarks`."""

    kernel: Kernel
    landmarks: Matrix
    #: The lower Cholesky factor of the landmarks' Gram matrix.
    factor: Array
    has_intercept: bool

    def __call__(self, X: Matrix) -> Array:
        features = self.coordinates(
            self.kernel(X.astype(np.float64), self.landmarks).T
        ).T
        return np.hstack([features, np.ones((len(features), int(self.has_intercept)))])

    def coordinates(self, values: Array) -> Array:
        """Return the weights of the functions with these values at the landmarks."""
        return solve_triangular(self.factor, values, lower=True, check_finite=False)

    def slope(self, row: Matrix, vectors: Array) -> Array:
        dual = solve_triangular(
            self.factor, vectors[: len(self.factor)], lower=True, trans="T"
        )
        return self._kernel_slope(row, self.landmarks) @ dual

    def unseen_slope(self, row: Matrix, queries: Matrix) -> Array:
        return self._kernel_slope(row, queries) - self.slope(row, self(queries).T)

    def as_weights(self, vectors: Array) -> Array:
        raise ValueError("parameter_influence needs a linear model.")

    def _kernel_slope(self, row: Matrix, others: Matrix) -> Array:
        """Take central differences, which serve any kernel."""
        row = dense(row).astype(np.float64)
        step = 1e-5 * (
            abs(
                self.landmarks[:100] - self.landmarks[[0] * min(100, len(self.factor))]
            ).max()
            or 1
        )
        ahead, behind = (
            self.kernel(
                row + sign * step * np.eye(row.shape[1]), others.astype(np.float64)
            )
            for sign in (1, -1)
        )
        return (ahead - behind) / (2 * step)


def _kernel(estimator: Estimator) -> Kernel:
    if estimator.kernel in ("precomputed", "sigmoid"):
        raise ValueError(
            f"kernel={estimator.kernel!r} is not supported. Influence needs a positive "
            "definite kernel that it can evaluate."
        )
    if callable(estimator.kernel) and not isinstance(estimator, KernelRidge):
        return estimator.kernel
    if callable(estimator.kernel):
        return partial(
            pairwise_kernels, metric=estimator.kernel, **estimator.kernel_params or {}
        )
    return partial(
        pairwise_kernels,
        metric=estimator.kernel,
        filter_params=True,
        gamma=getattr(estimator, "_gamma", estimator.gamma),
        degree=estimator.degree,
        coef0=estimator.coef0,
    )


def _objective(
    kernel: Kernel,
    X: Matrix,
    loss: Loss,
    outputs: Array,
    labels: Array,
    weights: Array,
    strength: float,
    intercept: float | None,
) -> Objective:
    moves = loss.gradient(outputs, labels) != 0
    if isinstance(loss, Hinge):
        loss = loss.fitted_to(outputs[weights > 0], labels[weights > 0])
        moves |= loss.band_root(outputs, labels)[..., 0] > 0
    moves |= loss.root(outputs, labels)[..., 0] > 0
    rows = np.flatnonzero(moves[:, 0] & (weights > 0))
    if len(rows) > _MAX_LANDMARKS:
        raise ValueError(
            f"The model rests on {len(rows)} rows, and kernel models are limited to "
            f"{_MAX_LANDMARKS}. A linear model on Nystroem features has no such limit."
        )
    if not len(rows):
        rows = np.arange(1)
    gram = dense(kernel(X[rows], X[rows]))
    factor, pivots, rank, _ = dpstrf(
        gram.T, tol=1e-13 * gram.diagonal().max(), lower=1, overwrite_a=1
    )
    rows, factor = rows[pivots - 1], np.tril(factor[:, :rank])
    features = KernelFeatures(
        kernel, X[rows[:rank]], factor[:rank], intercept is not None
    )

    design = np.ones((X.shape[0], rank + features.has_intercept))
    design[rows, :rank] = factor
    if len(others := np.setdiff1d(np.arange(X.shape[0]), rows)):
        design[others] = features(X[others])
    coef = features.coordinates(outputs[rows[:rank]] - (intercept or 0))
    ridge = np.full_like(coef, strength)
    if intercept is not None:
        coef, ridge = np.vstack([coef, intercept]), np.vstack([ridge, 0])
    return Objective(
        features=features,
        design=design,
        loss=loss,
        labels=labels,
        weights=weights,
        coef=coef,
        ridge=ridge,
        pull=ridge * coef,
        free_intercept=intercept is not None,
    )


class KernelModel(SupportVectorClassifier):
    """The adapter for SVC, SVR and KernelRidge."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, SVC | SVR | KernelRidge)

    def objective(self, training: Training) -> ConvexModel:
        X = self.numeric(training.inputs).astype(np.float64)
        describe = self._classifier if self.is_classifier else self._regressor
        if isinstance(self.estimator, KernelRidge):
            describe = self._ridge
        weights = training.folded_weights(X)
        convex = describe(_kernel(self.estimator), X, training.targets, weights)
        # libsvm's tol is in the outputs' units, and KernelRidge solves directly.
        unit = 1 if self.is_classifier else training.targets.std()
        is_tight = getattr(self.estimator, "tol", 0) <= 2e-3 * unit
        return replace(convex, gradient_tol=0) if is_tight else convex

    def _ridge(
        self, kernel: Kernel, X: Matrix, targets: Array, weights: Array
    ) -> ConvexModel:
        ridge, index = self.estimator, self.output_index or 0
        dual = ridge.dual_coef_.reshape(-1, self.n_outputs)[:, [index]]
        outputs = kernel(X, ridge.X_fit_.astype(np.float64)) @ dual
        alpha = np.broadcast_to(np.ravel(ridge.alpha), self.n_outputs)[index]
        objective = _objective(
            kernel, X, Squared(), outputs, targets[:, None], weights / 2, alpha, None
        )
        return ConvexModel([objective], "identity", None, "prediction")

    def _margins(self, X: Matrix) -> Array:
        """Return libsvm's outputs: one for each pair of classes, or the prediction."""
        svm = replaced(self.estimator, decision_function_shape="ovo")
        vars(svm).pop("feature_names_in_", None)
        as_trained = sparse.csr_matrix(X) if svm._sparse else dense(X)
        method = svm.decision_function if self.is_classifier else svm.predict
        return method(as_trained).reshape(X.shape[0], -1)

    def _regressor(
        self, kernel: Kernel, X: Matrix, targets: Array, weights: Array
    ) -> ConvexModel:
        svr = self.estimator
        rows = self._margins(X), targets[:, None], weights
        loss = Hinge(svr.epsilon, tolerance=svr.tol)
        objective = _objective(kernel, X, loss, *rows, 1 / svr.C, svr.intercept_[0])
        return ConvexModel([objective], "identity", None, "prediction")

    def _classifier(
        self, kernel: Kernel, X: Matrix, targets: Array, weights: Array
    ) -> ConvexModel:
        estimator = self.estimator
        classes = np.eye(len(self.classes))
        pairs = np.transpose(
            [first - second for first, second in combinations(classes, 2)]
        )
        codes = one_vs_rest_codes(2) if len(classes) == 2 else pairs
        weights = (
            weights
            * class_weights(estimator.class_weight, self.classes, targets, None)[
                targets
            ]
        )
        objectives = []
        for outputs, labels, intercept in zip(
            self._margins(X).T[:, :, None], codes.T, estimator.intercept_, strict=True
        ):
            rows = np.flatnonzero(labels[targets])
            own = outputs[rows], labels[targets[rows], None], weights[rows]
            loss = Hinge(tolerance=estimator.tol)
            objectives.append(
                _objective(kernel, X[rows], loss, *own, 1 / estimator.C, intercept)
            )
            if len(classes) > 2:
                objectives[-1].subset = Subset(rows, outputs)
        return ConvexModel(
            objectives,
            "identity" if len(classes) == 2 else "votes",
            codes,
            "decision value",
            partial(coupled, estimator._probA, estimator._probB, len(classes)),
        )
