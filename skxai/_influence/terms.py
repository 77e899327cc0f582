"""Exact scores for one set of a network's weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from .._models.layers import Flat, Outer, Probe, joined, prefers_factors
from .._utils.arrays import beside, concat, empty, to_host
from .._utils.blocks import runs
from .._utils.rows import n_rows, stack
from .._utils.typing import Array, DeviceArray, Rows
from .curvature import Curvature
from .gradients import (
    TrainingGradients,
    batches,
    margin_seed,
    row_forces,
    with_rows,
)
from .sketch import Sketch, Summaries

# Rows that are scored together against every query that shortlisted any of them.
_ROWS_TOGETHER = 64


class Queries(NamedTuple):
    """Queries' preconditioned gradients, each `forces` times its `probes`."""

    targets: Array
    probes: list[Probe]
    forces: Array
    summaries: Summaries | None


@dataclass(frozen=True)
class Term:
    """A trained copy of a net, or a checkpoint, and its weight in a sum of them."""

    training: TrainingGradients
    curvature: Curvature
    weight: float
    #: Whether a query's gradient is that of minus its loss, or else of its margin.
    on_loss: bool

    def queries(
        self, inputs: Rows, targets: Array | None, sketch: Sketch | None = None
    ) -> Queries:
        """Return the queries' gradients, at the predicted targets by default."""
        network, found, summaries = self.training.network, [], []
        layers = [
            _Layer(n_rows(inputs), prefers_factors(*shape, positions))
            for shape, positions in zip(network.shapes, network.positions, strict=True)
        ]
        for batch in batches(network, inputs, targets, on_loss=self.on_loss):
            blocks = batch.blocks if sketch is None else list(batch.blocks)
            pairs = zip(layers, self.curvature.precondition(blocks), strict=True)
            probes = [layer.add(batch.rows, probe) for layer, probe in pairs]
            if sketch is not None:
                summaries.append(sketch(blocks, len(batch.forces), probes))
            found.append((batch.targets, batch.forces))
        explained, forces = map(stack, zip(*found, strict=True))
        probes = [layer.whole() for layer in layers]
        if sketch is None:
            return Queries(explained, probes, forces, None)
        buckets, factors = zip(*summaries, strict=True)
        whole = Summaries(concat(buckets), [*map(joined, zip(*factors, strict=True))])
        return Queries(explained, probes, forces, whole)

    def pooled(self, inputs: Rows, classes: range, pooling: Array) -> Queries:
        """Sum the gradients of the queries' margins, by (classes, sums, queries)."""
        network = self.training.network
        n_sums = pooling.shape[1]
        totals: list[list[DeviceArray]] = [[0] * n_sums for _ in network.shapes]
        for rows, run in with_rows(network, inputs):
            ones = np.ones((1, len(run.outputs)), dtype=network.dtype)
            margins = np.array(
                [margin_seed(run, np.full(ones.size, k)) for k in classes]
            )
            for i, seed in enumerate(
                np.einsum("ksq,kqo->sqo", pooling[..., rows], margins)
            ):
                for total, block in zip(totals, run.blocks(seed), strict=True):
                    total[i] += block.combine(network.asarray(ones))
        blocks = [
            Outer.of_matrices(concat(total).reshape(n_sums, *shape))
            for total, shape in zip(totals, network.shapes, strict=True)
        ]
        probes: list[Probe] = [
            Flat(probe.flatten()) for probe in self.curvature.precondition(blocks)
        ]
        return Queries(np.zeros(n_sums), probes, np.ones(n_sums), None)

    def row_weights(self, rows: slice | Array, forces: Array) -> Array:
        """Return what the blocks of some training rows count by."""
        return self.weight * self.training.weights[rows] * self.curvature.forces(forces)

    def tiles(self, queries: Queries) -> Iterator[Array]:
        """Yield the (queries, rows) scores for runs of all the training rows."""
        for batch in self.training:
            scores = to_host(_products(queries.probes, batch.blocks))
            weights = self.row_weights(batch.rows, batch.forces)
            if self.on_loss:  # two small forces would underflow in single precision
                yield scores * np.outer(queries.forces, weights)
            else:
                yield np.multiply(scores, weights.astype(scores.dtype), out=scores)

    def pair_scores(self, queries: Queries, asking: Array, rows: Array) -> Array:
        """Score the queries at `asking` against the training `rows`, in pairs."""
        distinct, which, counts = np.unique(
            rows, return_inverse=True, return_counts=True
        )
        # Rows that the same classes of queries ask for share a matrix product.
        lowest, highest = np.full((2, len(distinct)), np.nan)
        np.fmin.at(lowest, which, queries.targets[asking])
        np.fmax.at(highest, which, queries.targets[asking])
        by_demand = np.lexsort((-counts, lowest, highest))
        distinct, which = distinct[by_demand], np.argsort(by_demand)[which]
        pairs = np.argsort(which, kind="stable")
        starts = np.append(0, counts[by_demand].cumsum())
        scores = np.empty(len(rows))
        for batch in self.training.take(distinct):
            blocks, first = list(batch.blocks), batch.rows.start
            weights = self.row_weights(distinct[batch.rows], batch.forces)
            for run in runs(len(weights), _ROWS_TOGETHER):
                own = pairs[starts[first + run.start] : starts[first + run.stop]]
                columns = which[own] - first
                scores[own] = weights[columns] * _chosen_products(
                    queries,
                    [block.take(run) for block in blocks],
                    asking[own],
                    columns - run.start,
                )
        return scores * queries.forces[asking]

    def self_influence(self, targets: Array) -> Array:
        """Score each training row for itself as a query, at `targets`."""
        scores, training = [], self.training
        for rows, run in with_rows(training.network, training.inputs):
            seed, forces = row_forces(run, training.targets[rows])
            if self.on_loss:
                asked, scales = row_forces(run, targets[rows])
            else:
                asked, scales = margin_seed(run, targets[rows]), np.ones(len(seed))
            signs = np.where((asked * seed).sum(axis=1) < 0, -1, 1)
            blocks = list(run.blocks(seed))
            if np.allclose(asked * signs[:, None], seed, rtol=1e-9, atol=1e-12):
                queries, scales = blocks, scales * signs
            else:
                queries = list(run.blocks(asked))
            products = self.curvature.paired_products(queries, blocks)
            scores.append(products * scales * self.row_weights(rows, forces))
        return np.concatenate(scores)


def _products(probes: Sequence[Probe], blocks: Iterable[Outer]) -> DeviceArray:
    pairs = zip(probes, blocks, strict=True)
    return reduce(iadd, (probe.products(block) for probe, block in pairs))


def _chosen_products(
    queries: Queries, blocks: Sequence[Outer], asking: Array, columns: Array
) -> Array:
    """Return some entries of the (queries, rows) dot products."""
    needed, lines = np.unique(asking, return_inverse=True)
    chosen: slice | Array = needed
    if 3 * len(needed) > needed[-1] - needed[0]:  # a copy would cost more than it saves
        chosen, lines = slice(needed[0], needed[-1] + 1), asking - needed[0]
    products = _products([probe.take(chosen) for probe in queries.probes], blocks)
    return to_host(products[beside(products, lines), beside(products, columns)])


class _Layer:
    """Gathers one layer's probes from batches of queries."""

    def __init__(self, n_queries: int, is_factored: bool) -> None:
        self._n_queries, self._is_factored = n_queries, is_factored
        self._blocks: list[Outer] = []
        self._values: DeviceArray | None = None

    def add(self, rows: slice, probe: Probe) -> Probe:
        """Keep a batch, and return it in the form that is kept."""
        if self._is_factored and isinstance(probe, Outer):
            self._blocks.append(probe)
            return probe
        flat = probe.flatten()
        if self._values is None:  # as joining the batches would hold them twice
            self._values = empty(flat, self._n_queries, flat.shape[1])
        self._values[rows] = flat
        return Flat(flat)

    def whole(self) -> Probe:
        return joined(self._blocks) if self._blocks else Flat(self._values)
