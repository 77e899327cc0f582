"""The adapter for CalibratedClassifierCV."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import check_cv
from sklearn.utils.validation import has_fit_parameter

from ..._utils.rows import take
from ..._utils.typing import Array, Estimator
from ..base import Model
from ..calibrators import Calibrator, Isotonic, Sigmoid, Temperature
from ..capabilities import Calibration, Members, Responder
from ..copying import replaced, thaw
from ..training import NotReplayableError, Part, Training
from .recording import fit_on_record
from .splits import replay_splits
from .weights import declines_weights, requests_weights, weight_params


class CalibratedModel(Model):
    """The mean of classifiers, each calibrated on rows that did not train it."""

    @classmethod
    def handles(cls, estimator: Estimator) -> bool:
        return isinstance(estimator, CalibratedClassifierCV)

    def calibrations(self, training: Training) -> list[Calibration]:
        wrapper, pairs = self.estimator, self.estimator.calibrated_classifiers_
        everything = np.arange(len(training.labels))
        is_frozen = isinstance(pairs[0].estimator, FrozenEstimator) or (
            isinstance(wrapper.cv, str)  # "prefit", until scikit-learn 1.8
        )
        is_ensemble = wrapper.ensemble in (True, "auto")
        if is_frozen and len(pairs) == 1:
            splits = [(everything, everything)]
        else:
            splitter = check_cv(wrapper.cv, training.labels, classifier=True)
            splits = replay_splits(splitter, training, self.name)
        if max(rows.max() for split in splits for rows in split) >= len(everything):
            raise NotReplayableError(
                f"The splits of {self.name} hold more than the {len(everything)} rows "
                "given to fit. Pass the whole training set."
            )

        if is_frozen or is_ensemble:
            return [
                Calibration(
                    base := self._part(pair, training, None if is_frozen else train),
                    [(base, test)],
                    self._calibrator(pair),
                    is_frozen=is_frozen,
                )
                for pair, (train, test) in zip(pairs, splits, strict=True)
            ]
        # The models that scored the calibration rows were not kept.
        base = self._part(pairs[0], training, None)
        folds = [(_refitted(base, training, train), test) for train, test in splits]
        return [Calibration(base, folds, self._calibrator(pairs[0]))]

    def _part(self, pair: Estimator, training: Training, rows: Array | None) -> Part:
        estimator = thaw(pair.estimator)
        # Temperature scaling trains on positions where the labels are strings.
        has_labels = np.array_equal(estimator.classes_, self.classes)
        if len(estimator.classes_) < len(self.classes):
            raise ValueError(
                f"A fold of {self.name} lacks a class. Train it with a stratified cv."
            )
        return Part(
            estimator,
            training.labels if has_labels else training.targets,
            rows,
            is_weighted=requests_weights(estimator)
            or has_fit_parameter(estimator, "sample_weight"),
        )

    def _calibrator(self, pair: Estimator) -> Calibrator:
        kinds = {"sigmoid": Sigmoid, "isotonic": Isotonic, "temperature": Temperature}
        has_decisions = hasattr(pair.estimator, "decision_function")
        method = "decision_function" if has_decisions else "predict_proba"
        return kinds[pair.method](pair.calibrators, method)

    def members(self, method: str) -> Members:
        pairs = self.estimator.calibrated_classifiers_
        if len(pairs) > 1:
            # Each fold is a wrapper of its own.
            folds = (
                replaced(self.estimator, calibrated_classifiers_=[p]) for p in pairs
            )
            return Members(
                [(f, method) for f in folds], lambda each: np.mean(each, axis=0)
            )
        calibrator = self._calibrator(pairs[0])
        return Members(
            [(pairs[0].estimator, calibrator.method)],
            lambda responses: calibrator.combine([lambda _: responses[0]], method),
            calibrator.step,
        )

    def combine(self, parts: Sequence[Responder], method: str) -> Array:
        return np.mean([part(method) for part in parts], axis=0)


def _refitted(base: Part, training: Training, rows: Array) -> Part:
    weights = training.weights[rows]
    takes_weights = base.is_weighted and not declines_weights(base.estimator)
    is_weighted = takes_weights and (weights != 1).any()
    with (
        weight_params(base.estimator, weights if is_weighted else None) as params,
        warnings.catch_warnings(action="ignore"),  # the user has seen them
    ):
        estimator = fit_on_record(
            base.estimator, 0, take(training.inputs, rows), base.labels[rows], **params
        )
    return base._replace(estimator=estimator, rows=rows)
