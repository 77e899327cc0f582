"""Training a whole model again on other rows, as its user would."""

import warnings

from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import HuberRegressor
from sklearn.utils import get_tags

from .._utils.randomness import kept_random_state
from .._utils.rows import as_rows
from .._utils.sklearn_private import BaseSearchCV
from .._utils.typing import Array, Estimator, Rows
from .base import Model
from .compose.pipeline import ChooseOutput
from .compose.recording import for_other_rows, is_sampler
from .compose.weights import requests_weights, weight_params
from .copying import nested, replaced, thaw
from .targets import as_labels


def refit(
    model: Model,
    X: Rows,
    y: Array,
    weights: Array | None,
    seed: int,
    *,
    relearn: bool = True,
) -> Model:
    """Train `model` on raw rows. Without `relearn`, its transformers stay as they are.

    What a search chose is kept. `seed` serves the parts that have none of their own.
    """
    steps = []
    # The user has seen the model's warnings, when it was first fitted.
    with kept_random_state(), warnings.catch_warnings(action="ignore"):
        for step in model.steps:
            if isinstance(step, ChooseOutput):
                y = y[:, step.output_index]
            elif is_sampler(step):
                step = for_other_rows(step, seed)
                X, y = step.fit_resample(as_rows(X), y)
                y = as_labels(y)
            elif not (relearn and _learns(step)):
                X = step.transform(X)
            else:
                step = for_other_rows(step, seed)
                X = _fit_transform(step, X, y, weights)
            steps.append(step)
        inputs = replaced(model, steps=[]).prepare(X)
        with weight_params(model.estimator, weights) as params:
            return replaced(model, steps=steps).retrained(inputs, y, seed, **params)


def _fit_transform(step: Estimator, X: Rows, y: Array, weights: Array | None) -> Rows:
    with weight_params(step, weights if requests_weights(step) else None) as params:
        if hasattr(step, "fit_transform"):
            return step.fit_transform(X, y, **params)
        return step.fit(X, y, **params).transform(X)


def held_in_refits(estimator: Estimator, model: Model) -> tuple[str, ...]:
    """Say what `refit` copies that the user's training of `estimator` would choose."""
    is_searched = any(isinstance(p, BaseSearchCV) for p in nested(thaw(estimator)))
    return (
        *["with what the search chose held fixed"] * is_searched,
        *["with the number of rounds held fixed"] * model.stopped_early,
    )


def _learns(step: Estimator) -> bool:
    if isinstance(step, ChooseOutput | FrozenEstimator):
        return False
    return not hasattr(step, "__sklearn_tags__") or get_tags(step).requires_fit


def learns_its_objective(model: Model) -> bool:
    """Tell whether other rows would change a convex model's features or settings."""
    estimator = model.estimator
    return (
        any(map(_learns, model.steps))
        or getattr(estimator, "class_weight", None) == "balanced"
        or hasattr(estimator, "cv")  # which chooses the penalty
        or isinstance(estimator, HuberRegressor)  # which estimates a scale
    )
