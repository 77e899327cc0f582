"""Which of the rows given to `fit` really trained a model."""

from numbers import Integral

import numpy as np
from sklearn.base import is_classifier
from sklearn.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor

from .._utils.typing import Array, Estimator

HistBoosting = HistGradientBoostingClassifier | HistGradientBoostingRegressor
Boosting = GradientBoostingClassifier | GradientBoostingRegressor


def trained_rows(estimator: Estimator, targets: Array) -> Array | None:
    """Return a mask without the rows that early stopping held out, if known."""
    mask, stratify = np.ones(len(targets), dtype=bool), is_classifier(estimator)
    seed = getattr(estimator, "random_state", None)
    if isinstance(estimator, HistBoosting):
        holds_out = estimator.do_early_stopping_ and estimator.validation_fraction
        seed = int(estimator._random_seed)
    elif isinstance(estimator, Boosting):
        holds_out = estimator.n_iter_no_change is not None
    elif isinstance(estimator, MLPClassifier | MLPRegressor):
        holds_out = estimator.early_stopping and estimator.solver != "lbfgs"
        stratify = stratify and estimator.n_outputs_ == 1
    else:
        holds_out = (
            isinstance(estimator, SGDClassifier | SGDRegressor)
            and estimator.early_stopping
        )
    if not holds_out:
        return mask
    if not isinstance(seed, Integral):
        return None
    rng = np.random.RandomState(int(seed))
    # An MLP draws its first weights from the same generator, before it splits.
    rng.uniform(size=sum(w.size + w.shape[1] for w in getattr(estimator, "coefs_", [])))
    _, held_out = train_test_split(
        np.arange(len(targets)),
        test_size=estimator.validation_fraction,
        stratify=targets if stratify else None,
        random_state=rng,
    )
    mask[held_out] = False
    return mask
