"""The adapters for wrappers whose outputs are a fixed function of their parts'."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import StackingClassifier, VotingClassifier, VotingRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import FunctionTransformer

from ..._utils.sklearn_private import LinearClassifierMixin
from ..._utils.typing import Array, Estimator
from ..base import Model
from ..capabilities import Members, Responder
from ..links import normalised
from ..training import Part, Training


class VotingModel(Model):
    """A weighted mean of predictions or probabilities."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, VotingClassifier | VotingRegressor)

    def parts(self, training: Training) -> list[Part]:
        if getattr(self.estimator, "voting", None) == "hard":
            raise ValueError(
                "One row seldom changes a hard vote, so it has no influence to "
                'measure. Use voting="soft", or explain one of the estimators_.'
            )
        return [Part(each, training.targets) for each in self.estimator.estimators_]

    def combine(self, parts: Sequence[Responder], method: str) -> Array:
        return self._mean([part(method) for part in parts])

    def members(self, method: str) -> Members:
        return Members(
            [(each, method) for each in self.estimator.estimators_], self._mean
        )

    def _mean(self, responses: list[Array]) -> Array:
        return np.average(responses, axis=0, weights=self.estimator._weights_not_none)


class OneVsRestModel(Model):
    """One binary classifier for each class. With several labels, only one is seen."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, OneVsRestClassifier) and not estimator.multilabel_

    def parts(self, training: Training) -> list[Part]:
        members = self.estimator.estimators_
        classes = range(len(self.classes))[-len(members) :]
        return [
            Part(member, (training.targets == k).astype(int))
            for k, member in zip(classes, members, strict=True)
        ]

    def combine(self, parts: Sequence[Responder], method: str) -> Array:
        return self._joined(method, [part(method) for part in parts])

    def members(self, method: str) -> Members:
        asked = [(each, method) for each in self.estimator.estimators_]
        return Members(asked, partial(self._joined, method))

    @staticmethod
    def _joined(method: str, responses: list[Array]) -> Array:
        if len(responses) == 1:
            return responses[0]
        positives = np.array([response[:, -1] for response in responses]).T
        return normalised(positives) if method == "predict_proba" else positives


class StackingModel(Model):
    """A classifier of the responses of other classifiers."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return (
            isinstance(estimator, StackingClassifier)
            and not estimator.passthrough
            and isinstance(
                getattr(estimator, "final_estimator_", None), LinearClassifierMixin
            )
        )

    def members(self, method: str) -> Members:
        stack = self.estimator
        asked = list(zip(stack.estimators_, stack.stack_method_, strict=True))

        def combine(responses: list[Array]) -> Array:
            # Of two probabilities it is given the second.
            skipped = len(self.classes) == 2
            X = np.hstack([r[:, -1:] if skipped else r for r in responses])
            return getattr(stack.final_estimator_, method)(X).reshape(len(X), -1)

        return Members(asked, combine)


class TransformedTargetModel(Model):
    """A regressor, and the way back to the target's units, which is held fixed."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, TransformedTargetRegressor)

    @property
    def caveats(self) -> tuple[str, ...]:
        is_learned = not isinstance(self.estimator.transformer_, FunctionTransformer)
        return ("with the target's transformer held fixed",) * is_learned

    def parts(self, training: Training) -> list[Part]:
        y = training.labels.reshape(len(training.labels), -1)
        labels = np.asarray(self.estimator.transformer_.transform(y))
        if labels.shape[1] == 1:
            return [Part(self.estimator.regressor_, labels[:, 0])]
        # The transformer may mix the outputs, so each of them counts.
        return [
            Part(self.estimator.regressor_, labels, output_index=index)
            for index in range(labels.shape[1])
        ]

    def combine(self, parts: Sequence[Responder], method: str) -> Array:
        columns = np.hstack([part(method) for part in parts])
        restored = np.asarray(self.estimator.transformer_.inverse_transform(columns))
        return restored.reshape(len(columns), -1)[:, [self.output_index or 0]]
