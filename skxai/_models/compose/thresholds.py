"""The adapter for a classifier with a decision threshold of its own."""

from numbers import Real
from operator import itemgetter
from typing import Any, Self

from sklearn import model_selection as ms

from ..._utils.typing import Array, Estimator, Rows
from ..base import Model
from ..capabilities import Members
from ..copying import replaced, thaw
from ..training import Part, Training
from .recording import for_other_rows
from .splits import replay_splits


class ThresholdModel(Model):
    """Its scores are those of the classifier inside. Only its decisions differ."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        kinds = ms.TunedThresholdClassifierCV, ms.FixedThresholdClassifier
        return isinstance(estimator, kinds)

    @property
    def _inner(self) -> Estimator:
        return thaw(getattr(self.estimator, "estimator_", self.estimator.estimator))

    def members(self, method: str) -> Members:
        return Members([(self._inner, method)], itemgetter(0))

    def delegate(self, training: Training) -> Part:
        wrapper = self.estimator
        if getattr(wrapper, "refit", True) or wrapper.cv == "prefit":
            return Part(self._inner, training.labels)
        splitter = (
            ms.StratifiedShuffleSplit(
                1, test_size=wrapper.cv, random_state=wrapper.random_state
            )
            if isinstance(wrapper.cv, Real)
            else ms.check_cv(wrapper.cv, training.labels, classifier=True)
        )
        rows = replay_splits(splitter, training, self.name)[0][0]
        return Part(self._inner, training.labels, rows)

    def retrained(self, inputs: Rows, labels: Array, seed: int, **params: Any) -> Self:
        wrapper = self.estimator
        is_prefit = getattr(wrapper, "cv", None) == "prefit"
        if not is_prefit and thaw(wrapper.estimator) is wrapper.estimator:
            return super().retrained(inputs, labels, seed, **params)
        # A clone would keep the classifier as it is, so the threshold stays instead.
        inner = for_other_rows(self._inner, seed).fit(inputs, labels, **params)
        return self._with(replaced(self.estimator, estimator_=inner))
