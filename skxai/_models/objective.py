"""A convex model as one or more penalised losses over linear outputs."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np
from scipy.sparse.linalg import lsqr
from scipy.special import expit, log_expit, softmax

from .._utils.typing import Array, Matrix
from .links import log_odds, log_odds_gradient
from .losses import Hinge, Loss

_BALANCING_ROUNDS = 5


class Features(Protocol):
    """The map from a model's inputs to the features that its outputs are linear in."""

    def __call__(self, X: Matrix) -> Matrix:
        """Return float64 features, ending in a column of ones for any intercept."""

    def slope(self, row: Matrix, vectors: Array) -> Array:
        """Return the gradients by `row` of ``features(row) @ vectors``, as columns."""

    def unseen_slope(self, row: Matrix, queries: Matrix) -> Array:
        """Do the same for the part of the kernel with `queries` that features omit."""

    def as_weights(self, vectors: Array) -> Array:
        """Turn vectors over the features into the input's weights, then intercepts."""


class Subset(NamedTuple):
    """The training rows that an objective has, as for one pair of many classes."""

    rows: Array
    #: The outputs of all training rows.
    outputs: Array


@dataclass(kw_only=True)
class Objective:
    """``sum(weights * loss(design @ coef, labels)) + penalty(coef)``, at its fit."""

    features: Features
    #: (rows, features) features of the training rows.
    design: Matrix
    loss: Loss
    #: (rows, outputs)
    labels: Array
    weights: Array
    #: (features, outputs)
    coef: Array
    #: The penalty's second derivatives, like `coef`. Infinite where L1 holds a zero.
    ridge: Array
    #: The penalty's gradient, like `coef`.
    pull: Array
    #: Whether the last feature is an intercept with no penalty.
    free_intercept: bool
    #: Where the loss is a mean, the share of the penalty that leaves with each row.
    penalty_shares: Array | None = None
    subset: Subset | None = None

    def __post_init__(self) -> None:
        self.outputs = self.design @ self.coef
        if isinstance(self.loss, Hinge):
            trained = self.weights > 0
            self.loss = self.loss.fitted_to(self.outputs[trained], self.labels[trained])
        #: The weighted loss's gradient by each row's outputs.
        self.residuals = self.weights[:, None] * self.loss.gradient(
            self.outputs, self.labels
        )
        #: A softmax's probabilities. They give its curvature with no matrix for a row.
        self.proba = softmax(self.outputs, axis=1) if self.coef.shape[1] > 1 else None
        if isinstance(self.loss, Hinge):
            self._balance_margin(self.loss)

    @cached_property
    def root(self) -> Array:
        """(rows, outputs, outputs) L, where L Lᵀ is the weighted loss's Hessian."""
        root = self.loss.root(self.outputs, self.labels)
        return np.sqrt(self.weights)[:, None, None] * root

    @property
    def is_weight(self) -> Array:
        """A mask like `coef`, without any free intercept."""
        mask = np.ones(self.coef.shape, dtype=bool)
        mask[-1] = not self.free_intercept
        return mask

    @property
    def all_outputs(self) -> Array:
        """The outputs of all training rows, those outside any `subset` too."""
        return self.outputs if self.subset is None else self.subset.outputs

    def spread(self, values: Array) -> Array:
        """Return values of its own rows among zeros for the other training rows."""
        if self.subset is None:
            return values
        spread = np.zeros((len(self.subset.outputs), *values.shape[1:]))
        spread[self.subset.rows] = values
        return spread

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """Return which of some training rows it has, and where among its own."""
        if self.subset is None:
            return np.arange(len(rows)), rows
        found = np.flatnonzero(np.isin(rows, self.subset.rows))
        return found, self.subset.rows.searchsorted(rows[found])

    def curvatures(self) -> Array:
        """Return the (rows, outputs) diagonals of L Lᵀ."""
        if self.proba is None:
            return np.square(self.root[:, 0])
        return self.weights[:, None] * self.proba * (1 - self.proba)

    def curvature(self, a: int, b: int) -> Array:
        """Return one entry of each row's L Lᵀ."""
        if self.proba is None:
            return np.square(self.root[:, 0, 0])
        return self.weights * self.proba[:, a] * ((a == b) - self.proba[:, b])

    def curve(self, V: Array, rows: slice | Array = slice(None)) -> Array:
        """Multiply (rows, outputs, columns) values by L Lᵀ."""
        if self.proba is None:
            return np.square(self.root[rows]) * V
        p = self.proba[rows]
        centred = V - p[:, None] @ V
        centred *= (self.weights[rows, None] * p)[:, :, None]
        return centred

    def root_times(self, V: Array) -> Array:
        """Multiply them by L."""
        if self.proba is None:
            return self.root * V
        scaled = np.sqrt(self.weights[:, None] * self.proba)[:, :, None] * V
        return scaled - self.proba[:, :, None] * scaled.sum(axis=1, keepdims=True)

    def in_single_precision(self) -> "Objective":
        """Return a copy whose `design`, `curve` and `root_times` keep to float32."""
        twin = copy(self)
        for name in "design", "weights", "root" if self.proba is None else "proba":
            setattr(twin, name, getattr(self, name).astype(np.float32))
        return twin

    def gradient(self) -> Array:
        """Return the objective's gradient, which is zero if the fit converged."""
        return (self.design.T @ self.residuals + self.pull) * np.isfinite(self.ridge)

    def _balance_margin(self, loss: Hinge) -> None:
        """On the kink any slope is valid. Find those that make the gradient zero."""
        gap, lowest, highest = loss.nearest_kink(self.outputs, self.labels)
        bounds = np.array([lowest, highest]) * self.weights
        plain, best = self.residuals, self.residuals
        least = np.linalg.norm(self.gradient())
        goal = 1e-3 * least
        for tolerance in loss.tolerances(self.outputs, self.labels):
            self.residuals = plain.copy()
            self._balance(
                np.flatnonzero((abs(gap) < tolerance) & (self.weights > 0)), bounds
            )
            if (size := np.linalg.norm(self.gradient())) < least:
                least, best = size, self.residuals
            if least <= goal:
                break
        self.residuals = best

    def _balance(self, rows: Array, bounds: Array) -> None:
        for _ in range(_BALANCING_ROUNDS):
            if not len(rows):
                return
            self.residuals[rows] = 0
            slopes = lsqr(
                self.design[rows].T,
                -self.gradient()[:, 0],
                atol=1e-10,
                btol=1e-10,
                iter_lim=2000,
            )[0]
            self.residuals[rows, 0] = valid = np.clip(slopes, *bounds[:, rows])
            # A row whose slope is out of bounds only lies near the kink.
            is_inside = np.abs(valid - slopes) < 1e-2 * self.weights[rows]
            rows = rows[is_inside & ~is_inside.all()]


@dataclass(frozen=True)
class ConvexModel:
    """Independent objectives, whose outputs stand side by side."""

    objectives: list[Objective]
    #: How the outputs become the quantity that is explained.
    link: Literal["identity", "exp", "softmax", "sigmoids", "votes"]
    #: (classes, outputs) each class's label in each output. None for a regressor.
    codes: Array | None
    units: str
    #: Turns outputs into probabilities, where that is neither a softmax nor sigmoids.
    proba: Callable[[Array], Array] | None = None
    #: Any sign, from the estimator itself, that its solver stopped short.
    stopped: str = ""
    #: What its solver guarantees, if anything: no larger entry of the gradient, or no
    #: larger squared Newton step to the optimum.
    gradient_tol: float = np.inf
    distance_tol: float = 0
    #: What a refit could change, and a step from the optimum does not.
    caveats: tuple[str, ...] = ()

    def labels(self, targets: Array) -> Array:
        """Return the label that `targets` gives each output."""
        return targets[:, None] if self.codes is None else self.codes[targets]

    def training_loss(self, responses: Array, targets: Array) -> Array:
        """Return each row's loss, given its predictions or decision values."""
        outputs = np.log(responses) if self.link == "exp" else responses
        return self.objectives[0].loss.value(outputs, self.labels(targets)).sum(axis=1)

    def respond(self, outputs: Array, method: str) -> Array:
        """Return the columns that the estimator's `method` gives at these outputs."""
        if method == "predict":
            return np.exp(outputs) if self.link == "exp" else outputs
        if method == "decision_function":
            if self.link != "votes" or self.codes is None:
                return outputs
            classes = (np.full(len(outputs), k) for k in range(len(self.codes)))
            return np.array([self.explained(outputs, k)[0] for k in classes]).T
        if self.proba is not None:
            return self.proba(outputs)
        if outputs.shape[1] == 1:
            return expit(np.array([-outputs[:, 0], outputs[:, 0]]).T)
        return softmax(
            outputs if self.link == "softmax" else log_expit(outputs), axis=1
        )

    def explained(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        """Return the explained quantity, before any exp, and its gradient."""
        if self.codes is None:
            return outputs[:, 0], np.ones_like(outputs)
        if self.link == "softmax":
            return log_odds(outputs, targets), log_odds_gradient(outputs, targets)
        if self.link == "sigmoids":
            logits = log_expit(outputs)
            gradient = log_odds_gradient(logits, targets) * expit(-outputs)
            return log_odds(logits, targets), gradient
        signs = self.codes[targets]
        if self.link == "identity":
            signs = signs if signs.shape[1] == 1 else np.maximum(signs, 0)
            return (signs * outputs).sum(axis=1), signs
        # SVC counts votes, and adds the squashed sum of margins to break ties.
        total = (signs * outputs).sum(axis=1)
        squash = 1 / (1 + np.abs(total))
        votes = (signs * outputs > 0).sum(axis=1)
        return votes + total * squash / 3, signs * (squash**2 / 3)[:, None]

    def through_link(self, explained: Array, drop: Array) -> Array:
        """Turn a first-order `drop` in what `explained` gave into the quantity's."""
        if self.link == "exp":
            return -np.exp(explained) * np.expm1(-drop)
        if self.link != "votes":
            return drop
        squashed = 3 * (explained - np.round(explained))
        squash = 1 - np.abs(squashed)
        total = squashed / squash - 3 * drop / squash**2
        return np.where(drop == 0, 0, squashed - total / (1 + np.abs(total))) / 3


def one_vs_rest_codes(n_classes: int) -> Array:
    """Return the labels of one output per class, or of one output for two classes."""
    return (2 * np.eye(n_classes) - 1)[:, 1 if n_classes == 2 else 0 :]


def class_weights(
    class_weight: object, classes: Array, targets: Array, weights: Array | None
) -> Array:
    """Return each class's weight. "balanced" counts rows by `weights`, if given."""
    if isinstance(class_weight, dict):
        return np.array([class_weight.get(label, 1.0) for label in classes.tolist()])
    if class_weight is None:
        return np.ones(len(classes))
    counts = np.bincount(targets, weights, minlength=len(classes))
    return counts.sum() / (len(classes) * np.where(counts > 0, counts, np.inf))
