"""The adapters for naive Bayes."""

import numpy as np
from sklearn.naive_bayes import CategoricalNB, ComplementNB, MultinomialNB

from ..._utils.typing import Array, Estimator, Rows
from ..base import Model
from .dense import DenseGradients, DenseNetwork, exact_gradients


class CategoricalModel(Model):
    """CategoricalNB, whose inputs are all codes."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, CategoricalNB)

    def categorical_columns(self, n_columns: int) -> Array:
        return np.ones(n_columns, dtype=bool)


class CountingModel(Model):
    """MultinomialNB and ComplementNB, which are linear in their input."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, MultinomialNB | ComplementNB)

    def logits(self, inputs: Rows) -> Array:
        return self.estimator.predict_log_proba(inputs)

    def input_gradients(self, inputs: Rows, layer: str) -> DenseGradients | None:
        bayes = self.estimator
        prior = bayes.class_log_prior_ * isinstance(bayes, MultinomialNB)
        stack = DenseNetwork([bayes.feature_log_prob_.T], [prior])
        return exact_gradients(self, stack, layer)
