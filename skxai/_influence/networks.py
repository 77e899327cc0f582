"""Scores for networks: a query's gradient, an inverse curvature, a row's gradient."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, softmax

from .._models import Model
from .._models.layers import Outer
from .._models.links import log_odds, per_class
from .._models.training import Training
from .._utils.blocks import join_blocks, runs
from .._utils.rows import dense, n_rows, stack, take
from .._utils.typing import Array, Rows
from .curvature import Curvature
from .engine import Engine
from .gradients import Flat, Probe, TrainingGradients, joined, margin_seed, with_rows
from .outputs import diagonal


class Term(NamedTuple):
    """One set of weights: a trained copy of a net, or a checkpoint."""

    training: TrainingGradients
    curvature: Curvature
    weight: float


class NetworkEngine(Engine):
    """A weighted sum of terms, which are networks of one architecture."""

    verifies_rows = False

    def __init__(
        self,
        model: Model,
        training: Training,
        terms: Sequence[Term],
        *,
        target: str,
        units: str,
    ) -> None:
        self._model, self._training, self._terms = model, training, terms
        self._on_loss, self.units = target == "loss", units
        network, curvature = terms[0].training.network, terms[0].curvature
        if any(term.training.network.shapes != network.shapes for term in terms):
            raise ValueError("The copies of the net must all have the same layers.")
        self.layers = network.names
        self.query_bytes = len(terms) * curvature.query_bytes(network)
        if network.skipped:
            self.doubt = (
                f"The scores leave out the parameters {network.skipped}, whose use is "
                "not a linear, convolutional, attention, embedding or norm layer run "
                "once for each row. Name the layers to use in `layers` to accept that."
            )

    def _probes(
        self, term: Term, inputs: Rows, targets: Array | None
    ) -> tuple[Array, list[Probe]]:
        """Return the targets, and the queries' preconditioned gradients."""
        batches, explained = [], []
        for rows, run in with_rows(term.training.network, inputs):
            own = self._model.choose(run.outputs) if targets is None else targets[rows]
            seed = -run.loss_seed(own) if self._on_loss else margin_seed(run, own)
            probes = term.curvature.precondition(run.blocks(seed))
            batches.append(
                [
                    Flat(p.flatten())
                    if isinstance(p, Outer) and not p.is_compact
                    else p
                    for p in probes
                ]
            )
            explained.append(own)
        return stack(explained), list(map(_join, zip(*batches, strict=True)))

    def _tiles(self, term: Term, probes: list[Probe]) -> Iterator[Array]:
        for batch in term.training:
            scores = reduce(
                iadd,
                (
                    p.products(block)
                    for p, block in zip(probes, batch.blocks, strict=True)
                ),
            )
            scores *= self._row_weights(term, batch.rows, batch.forces).astype(
                scores.dtype
            )
            yield scores

    def _row_weights(self, term: Term, rows: slice, forces: Array) -> Array:
        return term.weight * term.training.weights[rows] * term.curvature.forces(forces)

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        if targets is None and self._terms[0].training.network.model is not self._model:
            targets = self._model.predict(inputs)
        streams = []
        for term in self._terms:
            targets, probes = self._probes(term, inputs, targets)
            streams.append(self._tiles(term, probes))
        assert targets is not None
        return targets, (reduce(iadd, tiles) for tiles in zip(*streams, strict=True))

    def outputs(self, inputs: Rows) -> Array:
        """Return each class's log-odds (of two, the second's), or the prediction."""
        passes = self._terms[0].training.network.passes(inputs)
        outputs = stack([run.outputs for run in passes]).astype(np.float64)
        if not self._model.is_classifier:
            return outputs
        classes = (np.full(len(outputs), k) for k in self._classes)
        return np.column_stack([log_odds(outputs, k) for k in classes])

    @property
    def _classes(self) -> range:
        n = len(self._model.classes) if self._model.is_classifier else 1
        return range(n == 2, n)

    def respond(self, outputs: Array, method: str) -> Array:
        if method == "predict":
            return outputs
        logits = log_expit(outputs) if outputs.shape[1] > 1 else per_class(outputs)
        return softmax(logits, axis=1)

    def left_out(self) -> Array:
        return self.outputs(self._training.inputs)

    def effects(self, inputs: Rows, output: int, pooling: Array | None = None) -> Array:
        n, blocks = len(self._training.targets), []
        for run in runs(n_rows(inputs), self.block_size):
            targets = np.full(run.stop - run.start, self._classes[output])
            scores = join_blocks(self.scores(take(inputs, run), targets)[1], n, axis=1)
            blocks.append(scores if pooling is None else pooling[:, run] @ scores)
        return stack(blocks) if pooling is None else np.sum(blocks, axis=0)

    def find_fault(self, model: Model) -> str:
        if self._terms[0].training.network.model is not model:
            return ""  # a checkpoint or a copy has outputs of its own
        method = model.methods[-1]
        found = self.respond(self.outputs(model.probe), method)
        return model.compare(found, model.respond(model.probe, method), method)

    def self_influence(self) -> Array:
        if self._model.n_outputs > 1:
            return diagonal(self, self._training.inputs, self._training.targets)
        total = np.zeros(len(self._terms[0].training.targets))
        for term in self._terms:
            for batch in term.training:
                own = term.curvature.own_products(batch.blocks) * self._row_weights(
                    term, batch.rows, batch.forces
                )
                total[batch.rows] += own * (
                    batch.forces if self._on_loss else batch.alignments
                )
        return total

    def mislabel_scores(self) -> Array:
        # Self-influence finds fewer wrong labels than this, unless a net fits them all.
        misfits, targets = [], self._training.targets
        for training, *_ in self._terms:
            outputs = stack(
                [r.outputs for r in training.network.passes(training.inputs)]
            )
            misfits.append(
                -log_odds(outputs, targets)
                if self._model.is_classifier
                else np.square(outputs[:, 0] - targets)
            )
        return np.mean(misfits, axis=0)

    def perturbation_influence(
        self, inputs: Rows, targets: Array, rows: Array, training: Rows
    ) -> Array:
        terms = []
        for term in self._terms:
            network, known = term.training.network, term.training
            layers = [
                dense(probe.flatten())
                for probe in self._probes(term, inputs, targets)[1]
            ]
            terms.append(
                [
                    [
                        -term.weight
                        * known.weights[i]
                        * network.mixed_gradient(
                            take(training, np.array([j])),
                            known.targets[[i]],
                            list(map(np.reshape, vectors, network.shapes)),
                        )
                        for j, i in enumerate(rows)
                    ]
                    for vectors in zip(*layers, strict=True)
                ]
            )
        return np.sum(terms, axis=0)


def _join(probes: Sequence[Probe]) -> Probe:
    """Join batches of queries, as factors if all have as many positions."""
    positions = {p.deltas.shape[1] if isinstance(p, Outer) else 0 for p in probes}
    if len(positions) == 1 and 0 not in positions:
        return joined(probes)
    return Flat(stack([probe.flatten() for probe in probes]))
