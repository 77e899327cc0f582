"""Exact scores for one set of a network's weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from .._models.layers import Flat, Outer, joined
from .._utils.arrays import beside, concat, to_host
from .._utils.blocks import runs
from .._utils.rows import stack
from .._utils.typing import Array, DeviceArray, Rows
from .curvature import Curvature, Probe
from .gradients import (
    TrainingGradients,
    batches,
    margin_seed,
    row_forces,
    with_rows,
)
from .sketch import Sketch

# Rows that are scored together against every query that shortlisted any of them.
_ROWS_TOGETHER = 16


class Queries(NamedTuple):
    """Queries' preconditioned gradients, each `forces` times its `probes`."""

    targets: Array
    probes: list[Probe]
    forces: Array
    sketches: DeviceArray | None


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
        found, sketches = [], []
        network, curvature = self.training.network, self.curvature
        for batch in batches(network, inputs, targets, on_loss=self.on_loss):
            blocks = batch.blocks
            if sketch is not None:
                blocks = list(blocks)
                sketches.append(sketch(curvature.coupled(blocks), len(batch.forces)))
            probes = list(map(_compact, curvature.precondition(blocks)))
            found.append((batch.targets, probes, batch.forces))
        explained, by_batch, forces = zip(*found, strict=True)
        layers = list(map(_join, zip(*by_batch, strict=True)))
        sketched = concat(sketches) if sketches else None
        return Queries(stack(explained), layers, stack(forces), sketched)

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
        probes = list(map(_compact, self.curvature.precondition(blocks)))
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
        # Rows that many queries ask for come together, and share one matrix product.
        by_demand = np.argsort(-counts, kind="stable")
        distinct, which = distinct[by_demand], np.argsort(by_demand)[which]
        pairs = np.argsort(which, kind="stable")
        starts = np.append(0, counts[by_demand].cumsum())
        scores = np.empty(len(rows))
        for batch in self.training.take(distinct):
            blocks, first = list(batch.blocks), batch.rows.start
            weights = self.row_weights(distinct[batch.rows], batch.forces)
            is_few = len(queries.targets) <= _ROWS_TOGETHER
            for run in runs(len(weights), len(weights) if is_few else _ROWS_TOGETHER):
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
    probes, (needed, lines) = queries.probes, np.unique(asking, return_inverse=True)
    if 3 * len(needed) < len(queries.targets):  # or copying costs more than it saves
        probes, asking = [probe.take(needed) for probe in probes], lines
    products = _products(probes, blocks)
    return to_host(products[beside(products, asking), beside(products, columns)])


def _compact(probe: Probe) -> Probe:
    is_loose = isinstance(probe, Outer) and not probe.is_compact
    return Flat(probe.flatten()) if is_loose else probe


def _join(probes: Sequence[Probe]) -> Probe:
    """Join batches of queries, as factors if they all have them."""
    factored = [probe for probe in probes if isinstance(probe, Outer)]
    if len(factored) == len(probes):
        return joined(factored)
    return Flat(concat([probe.flatten() for probe in probes]))
