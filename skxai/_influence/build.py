"""From a fitted model, however it is nested, to the engine that scores its rows."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.frozen import FrozenEstimator

from .._models import Model, adapt
from .._models.calibrators import Parametric
from .._models.capabilities import Calibrates, Calibration, Combines, Delegates
from .._models.compose.provenance import selection
from .._models.compose.replay import as_given, recover, replay
from .._models.compose.weights import declines_weights
from .._models.training import NotReplayableError, Part, Training, other_rows
from .._utils.rows import take
from .._utils.typing import Array, Rows
from .calibration import CalibrationSet, Fold, calibrated_engine
from .engine import RANKING_ONLY, Engine
from .wrappers import CombinedEngine, FixedEngine, MappedEngine

#: Makes the engine of a model that holds no other, for a `target`.
Leaf = Callable[[Model, Training, str], Engine]


class EngineBuilder:
    """Replays each Pipeline, opens each wrapper, and has every engine prove itself.

    What cannot be answered is refused, unless `is_lenient`: a saved explainer must
    open, even one that an earlier release should have refused. It warns instead.
    """

    def __init__(self, leaf: Leaf, *, is_lenient: bool = False) -> None:
        self._leaf, self._is_lenient = leaf, is_lenient
        #: The engines that `leaf` made.
        self.leaves: list[Engine] = []

    def build(
        self, model: Model, X: Rows, inputs: Rows, y: Array, weights: Array, target: str
    ) -> Engine:
        """Return the engine that takes `model`'s inputs, and scores the rows of `X`."""
        engine, training = self._replayed(model, X, inputs, y, weights, target)
        if training.sources is None:
            return engine
        given = as_given(model, inputs, y, weights)
        return MappedEngine(model, given, engine, training, _unchanged)

    def _refuse(self, error: ValueError) -> None:
        if not self._is_lenient:
            raise error
        warnings.warn(f"This explainer's scores are inexact. {error}", stacklevel=2)

    def _replayed(
        self, model: Model, X: Rows, inputs: Rows, y: Array, weights: Array, target: str
    ) -> tuple[Engine, Training]:
        """Return the last step's engine, and what that step was trained on."""
        try:
            training = recover(model, X, inputs, y, weights)
        except NotReplayableError as error:
            self._refuse(error)
            training = as_given(model, inputs, y, weights)
        engine = self._engine(model, training, target)
        if not (engine.doubt and engine.verifies_rows and model.steps):
            return engine, training

        # Any transformer may have done something else in training.
        try:
            again = replay(model, X, y, weights, every_step=True)
        except NotReplayableError as error:
            engine.doubt += f" Or: {error}"
            return engine, training
        if again.replayed != training.replayed and not (
            (second := self._engine(model, again, target)).doubt
        ):
            return second, again
        if again.replayed:
            engine.doubt += (
                f" Or {' or '.join(again.replayed)} did not act on replay as in "
                "training: then pass the unfitted model, clone(model)."
            )
        return engine, training

    def _engine(self, model: Model, training: Training, target: str) -> Engine:
        if isinstance(model, Delegates):
            return self._part(model, training, model.delegate(training), target)
        if isinstance(model, Calibrates):
            each = partial(self._calibrated, model, training)
            parts = list(map(each, model.calibrations(training)))
        elif isinstance(model, Combines):
            parts = self._members(model, training, model.parts(training))
        else:
            return self._proved_leaf(model, training, target)
        engine = CombinedEngine(model, training, target, parts, model.combine)
        if RANKING_ONLY not in engine.caveats:  # which allows a stand-in
            self._prove_outputs(model, engine)
        return engine

    def _proved_leaf(self, model: Model, training: Training, target: str) -> Engine:
        trained = model.trained_rows(training.labels)
        if trained is not None:
            training = replace(training, weights=training.weights * trained)
        engine = self._leaf(model, training, target)
        self.leaves.append(engine)
        if trained is None:
            engine.doubt = (
                f"{model.name} held out rows for validation that cannot be told from "
                "the rest, so every row is scored as if it was trained on. Give the "
                "split an integer random_state, and pass fit the whole training set."
            )
        self._prove_outputs(model, engine)
        return engine

    def _prove_outputs(self, model: Model, engine: Engine) -> None:
        # On other rows, a kernel model's outputs cannot be rebuilt either.
        if not engine.doubt and (fault := engine.find_fault(model)):
            self._refuse(ValueError(fault))

    def _part(
        self, wrapper: Model, training: Training, part: Part, target: str = "output"
    ) -> Engine:
        """Return the engine of a model inside `wrapper`, on the wrapper's rows."""
        X, y, n = training.inputs, part.labels, len(part.labels)
        rows = slice(None) if part.rows is None else part.rows
        X, y = X if part.rows is None else take(X, rows), y[rows]
        model, inputs = adapt(part.estimator, X, wrapper.batch_size, part.output_index)
        is_weighted = part.is_weighted and not declines_weights(model.estimator)
        weights = training.weights[rows] if is_weighted else np.ones(len(y))
        if fault := model.find_fault():
            self._refuse(ValueError(fault))
        engine, inner = self._replayed(model, X, inputs, y, weights, target)
        if part.rows is not None:
            chosen = selection(part.rows, n)
            sources = chosen if inner.sources is None else inner.sources @ chosen
            inner = replace(inner, sources=sources)
        return MappedEngine(wrapper, training, engine, inner, model.prepare)

    def _members(
        self, model: Model, training: Training, parts: list[Part]
    ) -> list[Engine]:
        """Open each part. A frozen one that these rows did not train is a constant."""
        engines = [self._part(model, training, part) for part in parts]
        if all(engine.doubt for engine in engines):
            return engines
        return [
            _fixed(model, training, part, model.methods[-1])
            if engine.doubt and isinstance(part.estimator, FrozenEstimator)
            else engine
            for engine, part in zip(engines, parts, strict=True)
        ]

    def _calibrated(
        self, model: Model, training: Training, pair: Calibration
    ) -> Engine:
        calibrator, method = pair.calibrator, pair.calibrator.method
        if pair.is_frozen:
            base = _fixed(model, training, pair.base, method)
        else:
            base = self._part(model, training, pair.base)
        folds = [
            Fold(base if part is pair.base else self._part(model, training, part), rows)
            for part, rows in pair.held_out
        ]
        held_out = CalibrationSet(folds, training, method)
        # Folds that had to be trained again need not agree with those that were lost.
        is_proved = folds[0].engine is not base or calibrator.fits(*held_out.data)
        if is_proved or not pair.is_frozen:
            engine = calibrated_engine(model, training, base, calibrator, held_out)
            engine.verifies_rows = True
            if not (is_proved or engine.doubt):
                engine.doubt = other_rows(f"{model.name} was calibrated on other rows")
            return engine

        # They did not calibrate the frozen classifier, so they should have trained it.
        if not isinstance(calibrator, Parametric):
            raise ValueError(
                f"{model.name} was not calibrated on these rows. Pass fit those, or "
                "explain the frozen classifier inside by its own training rows."
            )
        parts = [self._part(model, training, pair.base)]
        engine = CombinedEngine(model, training, "output", parts, calibrator.combine)
        engine.caveats += ("with the calibration held fixed",)
        return engine


def _fixed(wrapper: Model, training: Training, part: Part, method: str) -> Engine:
    model = adapt(part.estimator, training.inputs, wrapper.batch_size)[0]
    return FixedEngine(model, training, method)


def _unchanged(inputs: Rows) -> Rows:
    return inputs
