"""Influence through a classifier and its calibrator.

A row counts in three ways: it moves the classifier's response to the query, it moves
the responses to the calibration rows and so the calibrator, and it may be one of those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._models import Model
from .._models.calibrators import Calibrator, Isotonic, Parametric, isotonic_knots
from .._models.links import normalised
from .._models.training import Training
from .._utils.rows import take
from .._utils.typing import Array, Rows
from .engine import RANKING_ONLY, Engine
from .outputs import OutputEngine, effects_by_block
from .wrappers import inherit_limits

# An isotonic fit has no derivative, so it is done again without each row.
_MAX_ISOTONIC_ROWS = 5000


class Fold(NamedTuple):
    """Some calibration rows, and the classifier whose responses to them were used."""

    engine: Engine
    rows: Array


class CalibrationSet:
    """The rows that one calibrator was fitted to."""

    def __init__(self, folds: Sequence[Fold], training: Training, method: str) -> None:
        self.folds, self._method = folds, method
        self._inputs = [take(training.inputs, fold.rows) for fold in folds]
        self._outputs = [
            fold.engine.outputs(inputs).astype(np.float64)
            for fold, inputs in zip(folds, self._inputs, strict=True)
        ]
        self.n_rows = len(training.targets)
        self.rows = np.concatenate([fold.rows for fold in folds])
        self.response = np.vstack(
            [fold.engine.respond(outputs, method) for fold, _, outputs in self._each()]
        )
        self.targets = training.targets[self.rows]
        self.weights = training.weights[self.rows]
        self.data = self.response, self.targets, self.weights

    def _each(self) -> list[tuple[Fold, Rows, Array]]:
        return list(zip(self.folds, self._inputs, self._outputs, strict=True))

    def pooled_effects(self, by_response: Array) -> Array:
        """Return each training row's effect on (sums, rows, columns) weighted sums."""
        total, start = np.zeros((len(by_response), self.n_rows)), 0
        for (engine, rows), inputs, outputs in self._each():
            weights = by_response[:, start : (start := start + len(rows))]
            # Central differences carry the weights back through any link.
            sizes = 1e-6 * (np.abs(outputs).mean(axis=0) + 1e-3)
            slopes = [
                engine.respond(outputs + step, self._method)
                - engine.respond(outputs - step, self._method)
                for step in np.diag(sizes)
            ]
            pooling = np.einsum("krc,src->ksr", slopes, weights) / (
                2 * sizes[:, None, None]
            )
            total += engine.pooled_effects(inputs, pooling)
        return total

    def responses_without(self) -> Array:
        """Return the (training rows, calibration rows, columns) responses."""
        blocks = [
            _without(engine, outputs[run], effects, self._method)
            for (engine, _), inputs, outputs in self._each()
            for run, effects in effects_by_block(
                engine, inputs, (outputs.shape[1], self.n_rows)
            )
        ]
        return np.concatenate(blocks).swapaxes(0, 1)


def _without(engine: Engine, outputs: Array, effects: Array, method: str) -> Array:
    """Return the (queries, training rows, columns) responses without each row."""
    moved = (outputs.T[:, :, None] - effects).reshape(len(effects), -1).T
    return engine.respond(moved, method).reshape(*effects.shape[1:], -1)


class _CalibratedEngine(OutputEngine):
    """Its outputs are the classifier's, and then some that stand for the calibrator."""

    def __init__(
        self, model: Model, training: Training, base: Engine, extra: Array, method: str
    ) -> None:
        self._base, self._extra, self._response = base, extra, method
        super().__init__(model, training, "output")
        self._width = self._n_outputs - len(extra)
        self.query_bytes += base.query_bytes

    def _with_extra(self, outputs: Array) -> Array:
        return np.hstack([outputs, np.tile(self._extra, (len(outputs), 1))])

    def outputs(self, inputs: Rows) -> Array:
        return self._with_extra(self._base.outputs(inputs))

    def left_out(self) -> Array:
        return self._with_extra(self._base.left_out())

    def predictions(self, outputs: Array) -> Array:
        return self._base.predictions(outputs[:, : self._width])

    def _split(self, outputs: Array) -> tuple[Array, Array]:
        """Return the classifier's response, and the calibrator's outputs."""
        response = self._base.respond(outputs[:, : self._width], self._response)
        return response, outputs[:, self._width :]


class ParametricEngine(_CalibratedEngine):
    """The calibrator's outputs are its parameters, the same for every query."""

    def __init__(
        self,
        model: Model,
        training: Training,
        base: Engine,
        calibrator: Parametric,
        held_out: CalibrationSet,
    ) -> None:
        inherit_limits(self, [base])
        self.reaches_certainty, self._calibrator = False, calibrator
        found = calibrator.sensitivity(*held_out.data)
        self._effects = held_out.pooled_effects(found.by_response)
        self._effects[:, held_out.rows] += found.own
        super().__init__(
            model, training, base, calibrator.parameters, calibrator.method
        )

    def respond(self, outputs: Array, method: str) -> Array:
        return self._calibrator.proba(*self._split(outputs))

    def all_effects(self, inputs: Rows, n_outputs: int) -> Array:
        effects = self._base.all_effects(inputs, self._width)
        shape = len(self._effects), *effects.shape[1:]
        return np.concatenate([effects, np.broadcast_to(self._effects[:, None], shape)])

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        effects = self._base.paired_effects(inputs, rows)
        return np.hstack([effects, self._effects[:, rows].T])

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        own = pooling[self._width :].sum(axis=2).T @ self._effects
        return own + self._base.pooled_effects(inputs, pooling[: self._width])


class IsotonicEngine(_CalibratedEngine):
    """The calibrator's outputs are added to its lines. They are 0 until a row goes."""

    def __init__(
        self,
        model: Model,
        training: Training,
        base: Engine,
        calibrator: Isotonic,
        held_out: CalibrationSet,
    ) -> None:
        inherit_limits(self, [base])
        self.reaches_certainty, self._calibrator = True, calibrator
        truth = calibrator.truth(held_out.targets).T

        def fit(response: Array, weights: Array) -> list[tuple[Array, Array]]:
            columns = zip(calibrator.scores(response).T, truth, strict=True)
            return [isotonic_knots(f, y, weights) for f, y in columns]

        self._replayed = fit(held_out.response, held_out.weights)
        self._lines = [
            fit(response, held_out.weights * (held_out.rows != row))
            for row, response in enumerate(held_out.responses_without())
        ]
        super().__init__(model, training, base, np.zeros(len(truth)), calibrator.method)

    def respond(self, outputs: Array, method: str) -> Array:
        response, added = self._split(outputs)
        scores = self._calibrator.scores(response)
        return normalised(_on_lines(scores, self._calibrator.knots) + added)

    def all_effects(self, inputs: Rows, n_outputs: int) -> Array:
        effects = self._base.all_effects(inputs, self._width)
        moved = _without(
            self._base, self._base.outputs(inputs), effects, self._response
        )
        scores = self._calibrator.scores(moved.reshape(-1, moved.shape[2]))
        changes = _on_lines(scores, self._replayed).reshape(*moved.shape[:2], -1)
        scores = scores.reshape(changes.shape)
        for row, lines in enumerate(self._lines):
            changes[:, row] -= _on_lines(scores[:, row], lines)
        return np.concatenate([effects, np.moveaxis(changes, 2, 0)])

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        effects = self._base.paired_effects(inputs, rows)
        moved = self._base.respond(self._base.outputs(inputs) - effects, self._response)
        scores = self._calibrator.scores(moved)
        after = [
            _on_lines(own[None], self._lines[row])
            for own, row in zip(scores, rows, strict=True)
        ]
        return np.hstack(
            [effects, _on_lines(scores, self._replayed) - np.vstack(after)]
        )

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        blocks = effects_by_block(self, inputs, (len(pooling), len(self._lines)))
        return np.sum(
            [(pooling[..., run] @ e).sum(axis=0) for run, e in blocks], axis=0
        )


def _on_lines(scores: Array, lines: Sequence[tuple[Array, Array]]) -> Array:
    pairs = zip(scores.T, lines, strict=True)
    return np.array([np.interp(column, *knots) for column, knots in pairs]).T


def calibrated_engine(
    model: Model,
    training: Training,
    base: Engine,
    calibrator: Calibrator,
    held_out: CalibrationSet,
) -> Engine:
    """Return the engine of one classifier and its calibrator."""
    if isinstance(calibrator, Parametric):
        return ParametricEngine(model, training, base, calibrator, held_out)
    assert isinstance(calibrator, Isotonic)
    if held_out.n_rows <= _MAX_ISOTONIC_ROWS:
        return IsotonicEngine(model, training, base, calibrator, held_out)
    smooth = calibrator.smoothed(*held_out.data)
    engine = ParametricEngine(model, training, base, smooth, held_out)
    engine.caveats += ("with a sigmoid for the isotonic fit", RANKING_ONLY)
    return engine
