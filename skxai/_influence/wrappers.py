"""Influence through steps and wrappers, from the engines of the models inside."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from .._models import Model
from .._models.capabilities import Calibrates, Responder
from .._models.links import as_predictions
from .._models.training import Training
from .._utils.blocks import join_blocks
from .._utils.rows import dense, n_rows, take
from .._utils.typing import Array, Matrix, Rows
from .engine import Engine
from .outputs import OutputEngine

_SYNTHETIC = "with the other synthetic rows held fixed"


def inherit_limits(engine: Engine, parts: Sequence[Engine]) -> None:
    """Give a wrapper's engine the doubts and caveats of its parts."""
    engine.doubt = next((part.doubt for part in parts if part.doubt), "")
    engine.caveats = tuple(dict.fromkeys(c for part in parts for c in part.caveats))
    engine.verifies_rows = any(part.verifies_rows for part in parts)
    engine.forgets_labels = all(part.forgets_labels for part in parts)
    engine.reaches_certainty = any(part.reaches_certainty for part in parts)


class MappedEngine(OutputEngine):
    """An engine whose model was trained on other rows, or gets other inputs.

    `model` and `training` are those outside. `prepare` turns their inputs into the
    inner engine's, and a row is credited with the `inner` training rows made from it.
    """

    def __init__(
        self,
        model: Model,
        training: Training,
        engine: Engine,
        inner: Training,
        prepare: Callable[[Rows], Rows],
    ) -> None:
        self._engine, self._inner, self._prepare = engine, inner, prepare
        inherit_limits(self, [engine])
        self._sources: Matrix | None = inner.sources
        # A synthetic row goes wholly with the source that it was drawn for, and moves
        # by the other's share without that one. Either source may be the first.
        self._credits: Matrix = self._sources
        if self._sources is not None and not engine.is_additive:
            self._credits = (self._sources.sign() + self._sources) / 2
        self.is_additive, self.own_loss = engine.is_additive, engine.own_loss
        super().__init__(model, training, "output")
        self.units, self.max_queries = engine.units, engine.max_queries
        self.query_bytes = engine.query_bytes
        if self._sources is not None and (self._sources.data < 1).any():
            self.caveats += (_SYNTHETIC,)
            self.units += f", {_SYNTHETIC}"
        if self._sources is not None:
            self.query_bytes += 256 * max(self._sources.shape)
            # A row's copies and blends would stay behind, and teach its label.
            self.forgets_labels &= bool(self._sources.sign().sum(axis=0).max() <= 1)

    def _credited(self, scores: Array) -> Array:
        """Turn the last axis from the inner training rows into the outer ones."""
        if self._sources is None:
            return scores
        flat = scores.reshape(-1, scores.shape[-1]) @ self._credits
        return flat.reshape(*scores.shape[:-1], -1)

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        if targets is None:
            targets = self._model.predict(inputs)
        tiles = self._engine.scores(self._prepare(inputs), targets)[1]
        if self._sources is None:
            return targets, tiles
        scores = join_blocks(tiles, self._sources.shape[0], axis=1)
        return targets, iter([np.ascontiguousarray(self._credited(scores))])

    def outputs(self, inputs: Rows) -> Array:
        return self._engine.outputs(self._prepare(inputs))

    def respond(self, outputs: Array, method: str) -> Array:
        return self._engine.respond(outputs, method)

    def all_effects(self, inputs: Rows, n_outputs: int) -> Array:
        return self._credited(
            self._engine.all_effects(self._prepare(inputs), n_outputs)
        )

    def _pairs(self, inputs: Rows, rows: Array) -> tuple[Rows, Array, Matrix]:
        """Pair each query with every inner row that comes from its own one of `rows`.

        Return the pairs' inputs and inner rows, and the (queries, pairs) credits.
        """
        credits = sparse.csr_array(self._credits.T)[rows]
        asking = np.arange(len(rows)).repeat(np.diff(credits.indptr))
        sums = sparse.csr_array((credits.data, np.arange(len(asking)), credits.indptr))
        return take(self._prepare(inputs), asking), credits.indices, sums

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        if self._sources is None:
            return self._engine.paired_effects(self._prepare(inputs), rows)
        inputs, inner, credits = self._pairs(inputs, rows)
        return credits @ self._engine.paired_effects(inputs, inner)

    def paired_scores(self, inputs: Rows, targets: Array, rows: Array) -> Array:
        if self._sources is None:
            return self._engine.paired_scores(self._prepare(inputs), targets, rows)
        inputs, inner, credits = self._pairs(inputs, rows)
        targets = targets.repeat(np.diff(credits.indptr))
        return credits @ self._engine.paired_scores(inputs, targets, inner)

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        return self._credited(
            self._engine.pooled_effects(self._prepare(inputs), pooling)
        )

    def left_out(self) -> Array:
        inner = self._engine.left_out()
        if self._sources is None:
            return inner
        # A row that was not trained on is left out already.
        outputs = self.outputs(self._training.inputs).astype(np.float64)
        copies, rows, _ = sparse.find(self._sources == 1)
        rows, first = np.unique(rows, return_index=True)
        outputs[rows] = inner[copies[first]]
        return outputs

    def predictions(self, outputs: Array) -> Array:
        return self._engine.predictions(outputs)

    def left_out_views(self) -> list[Array]:
        is_same = self._sources is None
        return self._engine.left_out_views() if is_same else super().left_out_views()

    def self_influence(self) -> Array:
        is_same = self._sources is None
        return self._engine.self_influence() if is_same else super().self_influence()

    def mislabel_scores(self) -> Array:
        is_same = self._sources is None
        return self._engine.mislabel_scores() if is_same else super().mislabel_scores()

    def _inner_rows(self, rows: Array) -> tuple[Array, Matrix]:
        """Return the inner rows that come from `rows`, and (those, rows) shares."""
        if self._sources is None:
            return rows, np.eye(len(rows))
        shares = self._sources[:, rows]
        inner = np.union1d(shares.nonzero()[0], [0])  # an engine needs a row
        return inner, shares[inner]

    def parameter_influence(self, rows: Array) -> Array:
        if self._sources is None:
            return self._engine.parameter_influence(rows)
        inner = self._inner_rows(rows)[0]
        credits = self._credits[inner][:, rows]
        changes = self._engine.parameter_influence(inner)
        return (credits.T @ changes.reshape(len(inner), -1)).reshape(
            -1, *changes.shape[1:]
        )

    def perturbation_influence(
        self, inputs: Rows, targets: Array, rows: Array, training: Rows
    ) -> Array:
        inner, shares = self._inner_rows(rows)
        slopes = self._engine.perturbation_influence(
            self._prepare(inputs), targets, inner, take(self._inner.inputs, inner)
        )
        return np.einsum("qi...,ir->qr...", slopes, dense(shares))


class CombinedEngine(OutputEngine):
    """A fixed function of several parts, whose outputs stand side by side."""

    def __init__(
        self,
        model: Model,
        training: Training,
        target: str,
        parts: Sequence[Engine],
        combine: Callable[[Sequence[Responder], str], Array],
    ) -> None:
        self._parts, self._combine = parts, combine
        inherit_limits(self, parts)
        self.caveats += model.caveats
        row = take(training.inputs, slice(1))
        self._widths = [part.outputs(row).shape[1] for part in parts]
        self._columns = [
            slice(*ends) for ends in pairwise(np.cumsum([0, *self._widths]))
        ]
        super().__init__(model, training, target)
        self.query_bytes += max(part.query_bytes for part in parts)

    def outputs(self, inputs: Rows) -> Array:
        return np.hstack(
            [part.outputs(inputs) for part in self._parts], dtype=np.float64
        )

    def respond(self, outputs: Array, method: str) -> Array:
        pairs = zip(self._parts, self._columns, strict=True)
        parts = [partial(part.respond, outputs[:, own]) for part, own in pairs]
        return self._combine(parts, method)

    def left_out(self) -> Array:
        return np.hstack([part.left_out() for part in self._parts])

    def predictions(self, outputs: Array) -> Array:
        if not isinstance(self._model, Calibrates):
            return super().predictions(outputs)
        # A calibrator has seen the labels, and flattens the errors that are sought.
        pairs = zip(self._parts, self._columns, strict=True)
        return np.mean([p.predictions(outputs[:, own]) for p, own in pairs], axis=0)

    def all_effects(self, inputs: Rows, n_outputs: int) -> Array:
        pairs = zip(self._parts, self._widths, strict=True)
        return np.concatenate(
            [part.all_effects(inputs, width) for part, width in pairs]
        )

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        return np.hstack([part.paired_effects(inputs, rows) for part in self._parts])

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        pairs = zip(self._parts, self._columns, strict=True)
        return np.sum(
            [p.pooled_effects(inputs, pooling[own]) for p, own in pairs], axis=0
        )


class FixedEngine(OutputEngine):
    """A model that the rows did not train. Its outputs are one response."""

    verifies_rows = False
    forgets_labels = True

    def __init__(self, model: Model, training: Training, method: str) -> None:
        self._response = method
        super().__init__(model, training, "output")

    def outputs(self, inputs: Rows) -> Array:
        response = self._model.respond(self._model.prepare(inputs), self._response)
        return response.astype(np.float64)

    def respond(self, outputs: Array, method: str) -> Array:
        return outputs

    def left_out(self) -> Array:
        return self.outputs(self._training.inputs)

    def predictions(self, outputs: Array) -> Array:
        return as_predictions(outputs, self._response)

    def effects(self, inputs: Rows, output: int) -> Array:
        return np.zeros((n_rows(inputs), len(self._training.targets)))

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        return np.zeros((pooling.shape[1], len(self._training.targets)))

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        return np.zeros((len(rows), self._n_outputs))
