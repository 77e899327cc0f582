"""The adapters for naive Bayes.

A multinomial model keeps, for each class, smoothed counts N of the features over some
rows: the class's own, or for the complement all others. Its weights are log(N / ΣN).
Removing a row subtracts its counts, so the refit is known exactly, and it is as sparse
as the row.
"""

import numpy as np
from scipy import sparse
from sklearn.naive_bayes import CategoricalNB, ComplementNB, MultinomialNB

from ..._kernels import inner, paired_inner
from ..._utils.rows import n_rows
from ..._utils.typing import Array, Estimator, Matrix, Rows
from ..base import Model
from ..training import Training, other_rows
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

    def closed_form(self, training: Training) -> "Counts":
        return Counts(self, training)


class Counts:
    """What each row adds to the counts of a `CountingModel`, and so to its logits."""

    def __init__(self, model: Model, training: Training) -> None:
        self._model, bayes = model, model.estimator
        self._is_complement = isinstance(bayes, ComplementNB)
        X = self._sparse(training.inputs)
        self._X, self._targets = X, training.targets
        self._weights = training.folded_weights(X)
        classes = np.eye(len(model.classes))[training.targets].T * self._weights
        self.doubt = ""
        if not (
            np.allclose(classes.sum(axis=1), bayes.class_count_, rtol=1e-4)
            and np.allclose(classes @ X, bayes.feature_count_, rtol=1e-4)
        ):
            self.doubt = other_rows(f"The counts of {model.name} are not of these rows")
        counts = bayes.feature_count_
        if self._is_complement:
            counts = bayes.feature_all_ - counts
        self._counts = counts + (
            bayes.alpha if bayes.force_alpha else np.maximum(bayes.alpha, 1e-10)
        )
        if not self._counts.all():
            raise ValueError(
                f"With alpha=0, {model.name} has infinite weights. Use a positive one."
            )
        self._changes = [self._without_each_row(k) for k in range(len(counts))]

    def _sparse(self, inputs: Rows) -> Matrix:
        X = sparse.csr_array(self._model.numeric(inputs), dtype=np.float64, copy=True)
        X.sum_duplicates()
        return X

    def _without_each_row(self, k: int) -> tuple[Matrix, Array, Array]:
        """Return how far class k's log N, log ΣN and log prior fall without a row."""
        bayes, counts = self._model.estimator, self._counts[k]
        weights = self._weights * ((self._targets == k) != self._is_complement)
        falls = sparse.csr_array(sparse.diags_array(weights) @ self._X)
        total = _fall_of_log(falls.sum(axis=1), counts.sum())
        falls.data = _fall_of_log(falls.data, counts[falls.indices])
        prior = np.zeros(len(weights))
        if not self._is_complement and bayes.fit_prior and bayes.class_prior is None:
            # Without its last row a class would be gone. Let it keep half of it.
            size = bayes.class_count_[k]
            prior = _fall_of_log(np.where(weights < size, weights, size / 2), size or 1)
        return falls, total, prior

    def logits(self, inputs: Rows) -> Array:
        bayes = self._model.estimator
        logits = self._model.numeric(inputs) @ bayes.feature_log_prob_.T
        return logits if self._is_complement else logits + bayes.class_log_prior_

    def effects(self, inputs: Rows, output: int, pooling: Array | None) -> Array:
        queries, counted = self._sparse(inputs), np.ones((n_rows(inputs), 1))
        if pooling is not None:
            queries, counted = pooling @ queries, pooling @ counted
        falls, _, prior = self._changes[output]
        own = queries @ self._model.estimator.feature_log_prob_[output]
        found = self._effects(
            output, inner(queries, falls), queries.sum(axis=1)[:, None], own[:, None]
        )
        return found + counted * prior

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        X = self._sparse(inputs)
        logits, lengths = X @ self._model.estimator.feature_log_prob_.T, X.sum(axis=1)
        columns = [
            self._effects(k, paired_inner(X, falls[rows]), lengths, logits[:, k], rows)
            + prior[rows]
            for k, (falls, _, prior) in enumerate(self._changes)
        ]
        return np.column_stack(columns)

    def _effects(
        self,
        k: int,
        products: Array,
        lengths: Array,
        logits: Array,
        rows: Array | slice = slice(None),
    ) -> Array:
        """Finish class k's effects from the queries' products with the falls."""
        falls, total = self._changes[k][0], self._changes[k][1][rows]
        effects = products - lengths * total
        if not self._is_complement:
            return effects
        if not self._model.estimator.norm:
            return -effects
        # The weights are divided by their sum, which falls too.
        counts = self._counts[k]
        fall = falls.sum(axis=1)[rows] - len(counts) * total
        return (effects - logits * fall) / (np.log(counts / counts.sum()).sum() - fall)


def _fall_of_log(part: Array, whole: Array | float) -> Array:
    # A part can pass the whole only by rounding, or if these are other rows.
    return -np.log1p(-np.minimum(part / whole, 1 - 1e-15))
