"""Boosters with Newton leaves, and an oracle that trains their leaves again.

The oracle shares no code with skxai. It takes only the leaves that rows reach from the
library, and works out the intercept and every value from the library's formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import expit, logit, logsumexp, softmax
from sklearn import ensemble
from sklearn.base import is_classifier
from xgboost import XGBClassifier, XGBRegressor

RATE, ROUNDS = 0.25, 8


def booster(library, kind, rounds=ROUNDS, **params):
    """Return a quiet, single-threaded model of a `kind` of `table`'s labels."""
    quiet = {"logging_level": "Silent", "allow_writing_files": False, "thread_count": 1}
    classifier, regressor, own = {
        "xgboost": (XGBClassifier, XGBRegressor, {"n_estimators": rounds, "n_jobs": 1}),
        "lightgbm": (
            LGBMClassifier,
            LGBMRegressor,
            {"n_estimators": rounds, "n_jobs": 1, "verbose": -1},
        ),
        "catboost": (
            CatBoostClassifier,
            CatBoostRegressor,
            {"iterations": rounds} | quiet,
        ),
        "hist": (
            ensemble.HistGradientBoostingClassifier,
            ensemble.HistGradientBoostingRegressor,
            {"max_iter": rounds},
        ),
        "plain": (
            ensemble.GradientBoostingClassifier,
            ensemble.GradientBoostingRegressor,
            {"n_estimators": rounds},
        ),
    }[library]
    make = classifier if kind in ("binary", "multiclass") else regressor
    return make(**{"learning_rate": RATE, "random_state": 0} | own | params)


def table(n=400, seed=0):
    """Return rows, a label of each kind for them, and weights of mean 1."""
    rng = np.random.default_rng(seed)
    X, weights = rng.normal(size=(n, 5)), rng.uniform(0.5, 1.5, n)
    signal = X[:, 0] + X[:, 1] ** 2 + X[:, 2] * X[:, 3] + rng.normal(size=n)
    labels = {
        "binary": (signal > 1.3).astype(int),
        "multiclass": np.digitize(signal, [0, 1.5]),
        "real": 3 * signal + 1,
        "positive": np.exp(signal / 4),
    }
    return X, labels, weights / weights.mean()


def leaves_of(model, X):
    """Return (rows, trees) leaves. Those of CatBoost serve all of a round's outputs."""
    if hasattr(model, "calc_leaf_indexes"):
        return model.calc_leaf_indexes(X).astype(int)
    if hasattr(model, "booster_"):
        return model.predict(X, pred_leaf=True)
    if hasattr(model, "apply"):
        return model.apply(X).reshape(len(X), -1).astype(int)
    found = []
    for nodes in (tree.nodes for trees in model._predictors for tree in trees):
        at = np.zeros(len(X), dtype=int)
        while not (here := nodes[at])["is_leaf"].all():
            goes_left = (
                X[np.arange(len(X)), here["feature_idx"]] <= here["num_threshold"]
            )
            at = np.where(
                here["is_leaf"], at, np.where(goes_left, here["left"], here["right"])
            )
        found.append(at)
    return np.transpose(found)


def explained(model, X, labels):
    """Return the model's own log-odds of `labels`, or its predictions."""
    if not is_classifier(model):
        return model.predict(X)
    return log_odds(np.log(model.predict_proba(X), dtype=float), labels)


def log_odds(logits, labels):
    is_own = np.arange(logits.shape[1]) == labels[:, None]
    return logits[is_own] - logsumexp(np.where(is_own, -np.inf, logits), axis=1)


def squared(F, y):
    return F - y, np.ones_like(F)


def logistic(scale=1):
    def derivatives(F, y):
        p = expit(scale * F)
        return scale * (p - y), scale**2 * p * (1 - p)

    return derivatives


def multinomial(factor):
    def derivatives(F, y):
        p = softmax(F, axis=1)
        if factor is None:
            return p - y, p[:, :, None] * (np.eye(3) - p[:, None])
        return p - y, factor * p * (1 - p)

    return derivatives


def tweedie(power, shift=0):
    def derivatives(F, y):
        a, b = y * np.exp((1 - power) * F), np.exp((2 - power) * F)
        return b - a, ((2 - power) * b - (1 - power) * a) * np.exp(shift)

    return derivatives


def exponential(F, y):
    return (1 - 2 * y) * np.exp((1 - 2 * y) * F), np.exp((1 - 2 * y) * F)


def pseudo_huber(F, y):
    root = np.sqrt(1 + ((F - y) / 8) ** 2)
    return (F - y) / root, root**-3


def squared_log(F, y):
    error = np.log1p(F) - np.log1p(y)
    return error / (F + 1), np.maximum((1 - error) / (F + 1) ** 2, 1e-6)


def fair(F, y):
    return 9 * (F - y) / (abs(F - y) + 9), (9 / (abs(F - y) + 9)) ** 2


def huber(is_newton):
    return lambda F, y: (
        np.clip(F - y, -6, 6),
        1.0 * (abs(F - y) < 6) if is_newton else F**0,
    )


@dataclass
class Recipe:
    """A model, and the formulas by which its library fits the leaves."""

    library: str
    kind: str
    derivatives: Callable
    #: The intercept as a function of the mean label, or "newton", or None for 0.
    start: Callable | str | None
    params: dict = field(default_factory=dict)
    l2: float = 0
    l1: float = 0
    max_step: float = np.inf
    n_steps: int = 1
    class_weights: tuple | None = None
    #: From margins to a binary model's log-odds, or to predictions.
    response: Callable = np.positive

    def __str__(self):
        settings = [f"{name}={value}" for name, value in self.params.items()]
        return " ".join([self.library, self.kind, *settings])

    def model(self):
        return booster(self.library, self.kind, **self.params)

    def refitted(self, leaves, y, weights, labels):
        """Return the outputs of the last rows of `leaves`, trained on the first."""
        n = len(y)
        if self.class_weights:
            weights = weights * np.take(self.class_weights, y)
        y = np.eye(3)[y] if self.kind == "multiclass" else y[:, None]
        F = np.zeros((len(leaves), y.shape[1]))
        if self.start == "newton":
            g, h = self.derivatives(F[:n], y)
            F -= weights @ g / (weights @ h)
        elif self.start:
            F += self.start(np.average(y, axis=0, weights=weights))
        for own in np.split(leaves, ROUNDS, axis=1):
            own, added = np.broadcast_to(own, F.shape), np.zeros_like(F)
            for _ in range(self.n_steps):
                added += self._step(own, *self.derivatives((F + added)[:n], y), weights)
            F += RATE * added
        if self.kind == "multiclass":
            return log_odds(self.response(F[n:]), labels)
        outputs = self.response(F[n:, 0])
        return outputs * (2 * labels - 1) if self.kind == "binary" else outputs

    def _step(self, leaves, g, h, weights):
        step = np.zeros(leaves.shape)
        for k, column in enumerate(leaves.T):
            is_in = column == np.unique(column)[:, None]
            members = is_in[:, : len(g)] * weights
            G, H = members @ g, np.tensordot(members, h, 1)
            if H.ndim == 3:
                values = -np.linalg.solve(H + self.l2 * np.eye(3), G[..., None])[..., 0]
            else:
                values = -np.sign(G) * np.maximum(abs(G) - self.l1, 0) / (H + self.l2)
            step[:, k] = values[:, k].clip(-self.max_step, self.max_step) @ is_in
        return step

    def finite_differences(self, model, X, y, weights, queries, labels, rows):
        """Return the rebuilt outputs, and their slopes in the log weights of `rows`."""
        leaves = leaves_of(model, np.vstack([X, queries]))

        def outputs(row, change):
            changed = weights * np.exp(change * (np.arange(len(y)) == row))
            return self.refitted(leaves, y, changed, labels)

        slopes = [(outputs(row, 1e-5) - outputs(row, -1e-5)) / 2e-5 for row in rows]
        return outputs(0, 0), np.transpose(slopes)


def _recipes():
    same, log, exp = np.positive, np.log, {"response": np.exp}
    for library, l2, factor in (
        ("xgboost", 1, 2),
        ("lightgbm", 0, 1.5),
        ("hist", 0, 1),
        ("plain", 0, 1.5),
    ):
        yield Recipe(library, "real", squared, same, l2=l2)
        yield Recipe(library, "binary", logistic(), logit, l2=l2)
        yield Recipe(library, "multiclass", multinomial(factor), log, l2=l2)

    for library, l2, names in [
        ("xgboost", 1, ["count:poisson", "reg:tweedie", "reg:gamma"]),
        ("lightgbm", 0, ["poisson", "tweedie", "gamma"]),
    ]:
        for power, name in zip([1, 1.5, 2], names, strict=True):
            shift = 0.7 * (power == 1)
            limit = {"max_step": shift} if shift and library == "xgboost" else {}
            loss, params = tweedie(power, shift), {"objective": name}
            yield Recipe(library, "positive", loss, log, params, l2, **exp, **limit)
        params = {"reg_lambda": 3, "reg_alpha": 0.7, "max_delta_step": 1.2}
        yield Recipe(library, "binary", logistic(), logit, params, 3, 0.7, 1.2)
        yield Recipe(library, "real", squared, same, {"colsample_bytree": 0.6}, l2)

    params = {"objective": "reg:pseudohubererror", "huber_slope": 8}
    yield Recipe("xgboost", "real", pseudo_huber, "newton", params, 1)
    params = {"objective": "reg:squaredlogerror"}
    yield Recipe("xgboost", "positive", squared_log, "newton", params, 1)
    params = {"scale_pos_weight": 3}
    yield Recipe(
        "xgboost", "binary", logistic(), "newton", params, 1, class_weights=(1, 3)
    )

    yield Recipe("lightgbm", "real", fair, same, {"objective": "fair", "fair_c": 9})
    yield Recipe(
        "lightgbm", "real", huber(False), same, {"objective": "huber", "alpha": 6}
    )
    params = {"sigmoid": 0.5}
    yield Recipe(
        "lightgbm",
        "binary",
        logistic(0.5),
        lambda p: 2 * logit(p),
        params,
        response=lambda F: F / 2,
    )
    params, separate = (
        {"objective": "multiclassova"},
        {"response": lambda F: log(expit(F))},
    )
    yield Recipe("lightgbm", "multiclass", logistic(), logit, params, **separate)

    params = {"class_weight": {0: 1, 1: 3}, "l2_regularization": 2}
    yield Recipe("hist", "binary", logistic(), logit, params, 2, class_weights=(1, 3))
    yield Recipe("hist", "positive", tweedie(1), log, {"loss": "poisson"}, **exp)
    yield Recipe("hist", "positive", tweedie(2), log, {"loss": "gamma"}, **exp)
    yield Recipe(
        "plain",
        "binary",
        exponential,
        lambda p: logit(p) / 2,
        {"loss": "exponential"},
        response=lambda F: 2 * F,
    )
    yield Recipe("plain", "real", squared, None, {"init": "zero"})

    yield Recipe("catboost", "real", squared, same, l2=3)
    for kind, loss in ("binary", logistic()), ("multiclass", multinomial(None)):
        for n_steps in 1, 10 if kind == "binary" else 3:
            params = {"leaf_estimation_iterations": n_steps}
            yield Recipe("catboost", kind, loss, None, params, 3, n_steps=n_steps)
    params = {"loss_function": "MultiClassOneVsAll"}
    yield Recipe("catboost", "multiclass", logistic(), None, params, 3, **separate)
    for power, name in (1, "Poisson"), (1.5, "Tweedie:variance_power=1.5"):
        yield Recipe(
            "catboost",
            "positive",
            tweedie(power),
            None,
            {"loss_function": name},
            3,
            **exp,
        )
    yield Recipe(
        "catboost", "real", huber(True), None, {"loss_function": "Huber:delta=6"}, 3
    )


RECIPES = list(_recipes())
