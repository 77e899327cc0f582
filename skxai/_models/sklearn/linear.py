"""What each of scikit-learn's linear models minimises."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import linear_model as lm
from sklearn.base import is_classifier
from sklearn.svm import LinearSVC, LinearSVR
from sklearn.utils import compute_sample_weight

from ..._utils.rows import dense, spaced
from ..._utils.sklearn_private import LinearClassifierMixin
from ..._utils.typing import Array, Estimator, Rows
from ..base import Model
from ..layers import LayerChoice
from ..links import normalised, per_class
from ..losses import Excess, Hinge, Logistic, Loss, Softmax, Squared, Tweedie
from ..objective import ConvexModel, Objective, class_weights, one_vs_rest_codes
from ..training import Training
from .backprop import NumpyNetwork
from .dense import DenseGradients, DenseNetwork, exact_gradients, with_own_link
from .holdout import without_validation_rows
from .linear_features import LinearFeatures, used_columns

_RIDGES = (lm.Ridge, lm.RidgeCV, lm.RidgeClassifier, lm.RidgeClassifierCV)
_NETS = (lm.Lasso, lm.LassoCV, lm.ElasticNet, lm.ElasticNetCV)
_GLMS = (lm.PoissonRegressor, lm.GammaRegressor, lm.TweedieRegressor)
_SGD = (lm.SGDClassifier, lm.SGDRegressor)
_CONVEX = (
    lm.LogisticRegression,
    lm.LogisticRegressionCV,
    lm.LinearRegression,
    *_RIDGES,
    *_NETS,
    *_GLMS,
    lm.HuberRegressor,
    LinearSVC,
    LinearSVR,
    *_SGD,
)


@dataclass(frozen=True)
class _Recipe:
    """``scale * sum(s * loss) + strength * (l1_ratio |w| + (1 - l1_ratio) w² / 2)``."""

    loss: Loss
    strength: float
    l1_ratio: float = 0
    scale: float = 1
    #: What the loss is averaged over: nothing, the "weights" or the "rows".
    mean_over: str | None = None
    #: liblinear's intercept is a penalised weight on a feature of this value.
    intercept_scaling: float | None = None


def _chosen(model: Estimator, name: str, output: int = 0) -> Any:
    """Return a parameter's value, which a CV variant has chosen for itself."""
    values = np.ravel(
        getattr(model, f"{name}_" if hasattr(model, f"{name}_") else name)
    )
    return values[output % len(values)]


def _recipe(model: Estimator, is_softmax: bool, output: int) -> _Recipe:
    if isinstance(model, lm.LogisticRegression):
        C, l1_ratio = _chosen(model, "C"), _chosen(model, "l1_ratio")
        # Where `penalty` is set, it overrides both.
        penalty = getattr(model, "penalty", "deprecated")
        return _Recipe(
            Softmax() if is_softmax else Logistic(),
            strength=0 if penalty is None else 1 / C,
            l1_ratio={"l1": 1, "l2": 0}.get(penalty, l1_ratio or 0),
            intercept_scaling=model.intercept_scaling
            if model.solver == "liblinear"
            else None,
        )
    if isinstance(model, LinearSVC) and model.multi_class == "ovr":
        loss: Loss = Hinge() if model.loss == "hinge" else Excess()
        return _Recipe(
            loss,
            1 / model.C,
            model.penalty == "l1",
            intercept_scaling=model.intercept_scaling,
        )
    if isinstance(model, LinearSVR):
        loss = (Excess if "squared" in model.loss else Hinge)(model.epsilon)
        return _Recipe(loss, 1 / model.C, intercept_scaling=model.intercept_scaling)
    if isinstance(model, lm.HuberRegressor):  # at its fitted scale
        loss = Excess(0, linear_from=model.epsilon * model.scale_)
        return _Recipe(loss, model.alpha, scale=0.5 / model.scale_)
    if isinstance(model, lm.LinearRegression):
        return _Recipe(Squared(), 0)
    alpha = _chosen(model, "alpha", output)
    if isinstance(model, _RIDGES):
        return _Recipe(Squared(), alpha, scale=0.5)
    if isinstance(model, _NETS):
        l1_ratio = getattr(model, "l1_ratio_", getattr(model, "l1_ratio", 1))
        return _Recipe(Squared(), alpha, l1_ratio, 0.5, "weights")
    if isinstance(model, _GLMS):
        power = getattr(model, "power", 1 + isinstance(model, lm.GammaRegressor))
        link = getattr(model, "link", "log")
        log_link = link == "log" or (link == "auto" and power > 0)
        return _Recipe(Tweedie(power, log_link), alpha, 0, 0.5, "weights")
    if isinstance(model, _SGD) and model.loss != "perceptron":
        loss, scale = {
            "hinge": (Hinge(), 1),
            "log_loss": (Logistic(), 1),
            "squared_hinge": (Excess(), 1),
            "modified_huber": (Excess(linear_from=2), 1),
            "squared_error": (Squared(), 0.5),
            "huber": (Excess(0, linear_from=model.epsilon), 0.5),
            "epsilon_insensitive": (Hinge(model.epsilon), 1),
            "squared_epsilon_insensitive": (Excess(model.epsilon), 1),
        }[model.loss]
        l1_ratio = {"l1": 1, "elasticnet": model.l1_ratio}.get(model.penalty, 0)
        return _Recipe(loss, alpha if model.penalty else 0, l1_ratio, scale, "rows")
    raise ValueError(
        f"{model!r} has no curvature to work with: the perceptron and Crammer-Singer "
        "losses are not supported."
    )


class LinearClassifier(Model):
    """The adapter for any model with `coef_` and `intercept_` that is not below."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, LinearClassifierMixin)

    @property
    def stack(self) -> DenseNetwork:
        """The model as a network of one layer."""
        weight = np.atleast_2d(dense(self.estimator.coef_)).T
        bias = np.broadcast_to(np.ravel(self.estimator.intercept_), weight.shape[1])
        return DenseNetwork([weight], [bias])

    def input_gradients(self, inputs: Rows, layer: str) -> DenseGradients | None:
        return exact_gradients(self, self.stack, layer)


class ConvexLinearModel(LinearClassifier):
    """The adapter for the linear models whose objective `_recipe` knows."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        # The multi-task models are subclasses, whose penalty ties their outputs.
        is_tied = isinstance(estimator, lm.MultiTaskElasticNet)
        return isinstance(estimator, _CONVEX) and not is_tied

    @cached_property
    def n_outputs(self) -> int:
        if isinstance(self.estimator, lm.RidgeClassifier | lm.RidgeClassifierCV):
            return super().n_outputs
        return 1 if is_classifier(self.estimator) else len(self.stack.biases[0])

    def objective(self, training: Training) -> ConvexModel:
        convex, stopped = _describe(self, training), self._stopped()
        promises = {} if stopped else self._promises(convex.objectives[0])
        return replace(convex, stopped=stopped, **promises)

    def _promises(self, objective: Objective) -> dict[str, Any]:
        """Say how near to the optimum a solver that converged must have come."""
        model, weights = self.estimator, objective.weights
        solver = getattr(model, "solver_", getattr(model, "solver", ""))
        features = objective.features
        assert isinstance(features, LinearFeatures)
        if model.coef_.dtype != np.float64:
            return {}
        if isinstance(model, _NETS):  # by the duality gap
            bound = 8 * np.max(model.dual_gap_) * weights.sum()
            return {"gradient_tol": 0, "distance_tol": bound}
        if solver.startswith(("lbfgs", "newton")) and not isinstance(model, _RIDGES):
            shift = np.abs(features.center).max(initial=0)
            return {"gradient_tol": 20 * model.tol * weights.sum() * (1 + shift)}
        is_direct = solver in ("cholesky", "svd") or (
            isinstance(model, lm.LinearRegression) and not features.is_sparse
        )
        is_tight = (
            isinstance(model, LinearSVR | lm.HuberRegressor) and model.tol <= 1e-4
        )
        return {"gradient_tol": 0} if is_direct or is_tight else {}

    def _stopped(self) -> str:
        model = self.estimator
        limit, n_iter = (
            getattr(model, "max_iter", None),
            getattr(model, "n_iter_", None),
        )
        if limit and n_iter is not None and np.max(n_iter) >= limit:
            return "It has not converged in max_iter: raise that, or scale the columns."
        if isinstance(model, _SGD) or "sag" in getattr(model, "solver", ""):
            return "It has likely not converged, as its solver stops early: lower tol."
        return ""

    def trained_rows(self, labels: Array) -> Array | None:
        sgd = self.estimator
        if not (isinstance(sgd, _SGD) and sgd.early_stopping):
            return super().trained_rows(labels)
        return without_validation_rows(
            labels,
            sgd.validation_fraction,
            sgd.random_state,
            stratify=self.is_classifier,
        )


class PlainLinearModel(ConvexLinearModel):
    """The adapter for those that are also a network under its usual loss."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        plain = lm.LogisticRegression, lm.LinearRegression, lm.Ridge
        return isinstance(estimator, plain)

    @cached_property
    def _linked(self) -> DenseNetwork | None:
        return with_own_link(self, self.stack) if self.is_classifier else None

    def logits(self, inputs: Rows) -> Array:
        # Probabilities round to 1 from log-odds of about 37, and to 0 from -745.
        if self._linked is None or self._linked.one_vs_rest:
            return super().logits(inputs)
        return per_class(self.estimator.decision_function(inputs))

    def network(self, training: Training, layers: LayerChoice) -> NumpyNetwork:
        if self._linked and self._linked.one_vs_rest:
            raise ValueError(
                f"A one-vs-rest {self.name} is no network. Use InfluenceExplainer."
            )
        has_bias = self.estimator.fit_intercept
        return NumpyNetwork(self, self.stack, layers, has_bias=has_bias)


def _describe(model: ConvexLinearModel, training: Training) -> ConvexModel:
    """Describe what a linear model minimised on these rows."""
    estimator, X = model.estimator, model.numeric(training.inputs)
    targets, weights = training.targets, training.folded_weights(X)
    output = model.output_index or 0
    stack = model.stack.only(output) if model.n_outputs > 1 else model.stack
    coef, intercept = stack.weights[0].astype(np.float64), stack.biases[0]
    has_softmax = coef.shape[1] > 1 and isinstance(estimator, lm.LogisticRegression)
    linked = with_own_link(model, stack) if has_softmax else None
    is_softmax = has_softmax and not (linked and linked.one_vs_rest)
    recipe = _recipe(estimator, is_softmax, output)
    n_counted = {"weights": weights.sum(), "rows": len(weights), None: 1}[
        recipe.mean_over
    ]
    shares = {
        "weights": weights / n_counted,
        "rows": (weights > 0) / n_counted,
        None: None,
    }[recipe.mean_over]

    codes, labels, row_weights = None, targets[:, None], weights[:, None]
    if model.is_classifier:
        n_classes = len(model.classes)
        codes = np.eye(n_classes) if is_softmax else one_vs_rest_codes(n_classes)
        labels = codes[targets]
        counts_weights = isinstance(estimator, lm.LogisticRegression | LinearSVC)
        by_class = class_weights(
            estimator.class_weight,
            model.classes,
            targets,
            weights if counts_weights else None,
        )[targets, None]
        if model.n_outputs > 1 and estimator.class_weight:
            by_class = compute_sample_weight(estimator.class_weight, training.labels)
            by_class = by_class[:, None]
        if n_classes > 2 and isinstance(estimator, LinearSVC | lm.SGDClassifier):
            by_class = np.where(labels > 0, by_class, 1)  # "the rest" is unweighted
        row_weights = row_weights * by_class
    row_weights = recipe.scale * np.broadcast_to(row_weights, labels.shape)

    l1, l2 = (
        recipe.strength * n_counted * r for r in (recipe.l1_ratio, 1 - recipe.l1_ratio)
    )
    pins_zeros = l1 > 0 or getattr(estimator, "positive", False)
    free_intercept = estimator.fit_intercept and recipe.intercept_scaling is None
    is_sparse = sparse.issparse(X)
    used = used_columns(X)
    # With a free intercept any shift is exact, and a rough one removes large offsets.
    center = np.zeros(X.shape[1])
    if free_intercept and not is_sparse:
        center = X[spaced(len(X), 1000)].mean(axis=0, dtype=np.float64)

    objectives: list[Objective] = []
    for outputs in np.split(
        np.arange(coef.shape[1]), 1 if is_softmax else coef.shape[1]
    ):
        nonzero = coef[:, outputs].any(axis=1)
        columns = np.flatnonzero(nonzero | (used & (not pins_zeros)))
        if not len(columns) and not estimator.fit_intercept:
            columns = np.arange(1)  # nothing can move, but H needs an entry
        if pins_zeros or not objectives:
            unseen = ~(used | nonzero) & (not pins_zeros)
            features = LinearFeatures(
                X.shape[1],
                columns,
                center[columns],
                estimator.fit_intercept,
                is_sparse,
                unseen,
            )
            design = features(X)
        else:
            columns = features.columns
        theta = coef[columns][:, outputs]
        # How far each weight moves for a unit of the quantity that is penalised.
        unit = np.ones((len(theta), 1))
        if estimator.fit_intercept:
            theta = np.vstack([theta, intercept[outputs] + features.center @ theta])
            unit = np.vstack([unit, recipe.intercept_scaling or np.inf])
        pinned = pins_zeros & (theta == 0) & np.isfinite(unit)
        objectives.append(
            Objective(
                features=features,
                design=design,
                loss=recipe.loss,
                labels=labels[:, outputs],
                weights=row_weights[:, outputs[0]],
                coef=theta,
                ridge=np.where(pinned, np.inf, l2 / unit**2),
                pull=l2 * theta / unit**2 + l1 * np.sign(theta) / unit,
                free_intercept=free_intercept,
                penalty_shares=shares,
            )
        )

    caveats = ("with the same weights at zero",) * bool(pins_zeros)
    describe = partial(ConvexModel, objectives, codes=codes, caveats=caveats)
    if codes is None:
        is_log = isinstance(recipe.loss, Tweedie) and recipe.loss.log_link
        return describe("exp" if is_log else "identity", units="prediction")
    if not isinstance(recipe.loss, Softmax | Logistic):
        return describe("identity", units="decision value", proba=_clipped)
    if len(codes) == 2:
        return describe("identity", units="log-odds")
    return describe("softmax" if is_softmax else "sigmoids", units="log-odds")


def _clipped(outputs: Array) -> Array:
    """Return the probabilities of the modified Huber loss."""
    return normalised((outputs.clip(-1, 1) + 1) / 2)
