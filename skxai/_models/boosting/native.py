"""Estimators around the boosters that XGBoost and LightGBM train natively."""

from functools import partial
from typing import Any, Protocol, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from ..._utils.rows import as_rows
from ..._utils.typing import Array, Rows
from ..links import normalised


class NativeBooster(Protocol):
    """A private copy of a library's booster, behind the calls that all share."""

    booster: Any
    n_features: int
    #: The number of classes that its objective predicts, or 0.
    n_classes: int

    def predict(self, X: Rows) -> Array:
        """Return probabilities, or a regression's predictions."""

    def retrained(self, X: Rows, targets: Array, weights: Array | None) -> Self:
        """Train another with the same settings and number of rounds."""


class WrappedBooster(BaseEstimator):
    """A fitted estimator that no call of `fit` changes. `skxai.wrap` makes one."""

    def __init__(self, native: NativeBooster, classes: Array | None = None) -> None:
        self.native = native
        self.classes = classes

    def fit(self, X: Rows, y: Rows = None, sample_weight: Rows = None) -> Self:
        """Do nothing, so that it can end a Pipeline whose other steps are fitted."""
        return self

    @property
    def n_features_in_(self) -> int:
        """The number of columns that the booster takes."""
        return self.native.n_features

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __repr__(self) -> str:
        kind = type(self.native.booster)
        classes = "" if self.classes is None else f", classes={self.classes.tolist()}"
        return f"wrap({kind.__module__.partition('.')[0]}.Booster{classes})"

    def __reduce__(self) -> tuple[Any, ...]:
        from ..wrap import wrap  # a saved file names only what is public

        return partial(wrap, classes=self.classes), (self.native.booster,)


class WrappedClassifier(ClassifierMixin, WrappedBooster):
    """A native booster that predicts classes."""

    classes: Array

    @property
    def classes_(self) -> Array:
        """The label of each of the booster's classes."""
        return self.classes

    def predict_proba(self, X: Rows) -> Array:
        """Return the probability of each class."""
        outputs = self.native.predict(as_rows(X))
        return normalised(outputs.reshape(len(outputs), -1).astype(np.float64))

    def predict(self, X: Rows) -> Array:
        """Return the likeliest class."""
        return self.classes[self.predict_proba(X).argmax(axis=1)]


class WrappedRegressor(RegressorMixin, WrappedBooster):
    """A native booster that predicts numbers."""

    def predict(self, X: Rows) -> Array:
        """Return the booster's predictions."""
        return self.native.predict(as_rows(X))
