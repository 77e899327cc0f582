"""Which of the rows given to `fit` really trained a model."""

from numbers import Integral

import numpy as np
from sklearn.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.model_selection import train_test_split

from .._utils.typing import Array
from .base import Model

HistBoosting = HistGradientBoostingClassifier | HistGradientBoostingRegressor
Boosting = GradientBoostingClassifier | GradientBoostingRegressor


def trained_rows(model: Model, targets: Array) -> Array | None:
    """Return a mask that leaves out the rows which early stopping held out.

    The split goes by position, so it is right only for the training set, in order.
    None means that it was random, and cannot be repeated.
    """
    estimator, mask = model.estimator, np.ones(len(targets), dtype=bool)
    seed = getattr(estimator, "random_state", None)
    if isinstance(estimator, HistBoosting):
        holds_out = estimator.do_early_stopping_ and estimator.validation_fraction
        seed = int(estimator._random_seed)
    elif isinstance(estimator, Boosting):
        holds_out = estimator.n_iter_no_change is not None
    else:
        holds_out = (
            isinstance(estimator, SGDClassifier | SGDRegressor)
            and estimator.early_stopping
        )
    if not holds_out:
        return mask
    if not isinstance(seed, Integral):
        return None
    _, held_out = train_test_split(
        np.arange(len(targets)),
        test_size=estimator.validation_fraction,
        stratify=targets if model.is_classifier else None,
        random_state=seed,
    )
    mask[held_out] = False
    return mask
