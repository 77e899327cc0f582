"""The one path from a network's rows to dot products of their gradients."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from .._models.layers import Network, Outer, Pass
from .._models.links import log_odds_gradient
from .._models.training import Training
from .._utils.blocks import rows_that_fit
from .._utils.rows import stack
from .._utils.typing import Array, Matrix, Rows


def with_rows(network: Network, inputs: Rows) -> Iterator[tuple[slice, Pass]]:
    """Yield each batch's forward pass with its positions."""
    start = 0
    for run in network.passes(inputs):
        yield slice(start, start := start + len(run.outputs)), run


def margin_seed(run: Pass, targets: Array) -> Array:
    """Return the seed of the targets' log-odds, or of a regressor's predictions."""
    if run.outputs.shape[1] == 1:
        return run.seed(np.ones_like(run.outputs))
    return run.seed(log_odds_gradient(run.outputs, targets))


def row_forces(run: Pass, targets: Array) -> tuple[Array, Array, Array]:
    """Split minus the loss's seed into one as long as the margin's, and a force.

    The third result is the cosine between that seed and the margin's.
    """
    downhill = -run.loss_seed(targets)
    if targets.ndim > 1:  # the loss of several outputs, which has no one margin
        forces = np.linalg.norm(downhill, axis=1)
        return (
            downhill / np.maximum(forces, 1e-300)[:, None],
            forces,
            np.ones(len(forces)),
        )
    upward = margin_seed(run, targets)
    # Raw outputs that are probabilities cannot all rise, so that part has no length.
    is_shared = upward.shape[1] == run.outputs.shape[1] > 1
    up, down = (
        s - s.mean(axis=1, keepdims=True) * is_shared for s in (upward, downhill)
    )
    up_length, down_length = np.linalg.norm(up, axis=1), np.linalg.norm(down, axis=1)
    # A smaller force is rounding error, and so is its direction.
    known = (down_length > 1e-12 * up_length) & (up_length > 0)
    forces, cosines = np.zeros(len(up)), np.ones(len(up))
    forces[known] = down_length[known] / up_length[known]
    cosines[known] = (up * down).sum(axis=1)[known] / (up_length * down_length)[known]
    upward[known] = downhill[known] / forces[known, None]
    return upward, forces, cosines


def joined(blocks: Sequence[Any]) -> Outer:
    """Concatenate one layer's batches of rows."""
    return replace(
        blocks[0],
        inputs=stack([b.inputs for b in blocks]),
        deltas=stack([b.deltas for b in blocks]),
    )


class Batch(NamedTuple):
    """Training rows. Minus a row's loss gradient is `forces` times its `blocks`.

    Under cross-entropy the blocks are the gradient of the label's log-odds, and the
    force is 1 - p. Keeping them apart lets rows be reweighted after the fact.
    """

    rows: slice
    blocks: Iterable[Outer]
    forces: Array
    #: 1 if the blocks are the gradient of the margin, -1 if they are minus it.
    alignments: Array


class TrainingGradients:
    """The training rows' gradients: held if their factors are small, else streamed."""

    def __init__(
        self, network: Network, inputs: Rows, targets: Array, weights: Array
    ) -> None:
        self.network, self.inputs, self.targets, self.weights = (
            network,
            inputs,
            targets,
            weights,
        )
        self._held: list[Batch] | None = None
        row_bytes = 8 * sum(map(sum, network.shapes))
        if max(network.positions) == 1 and len(targets) <= rows_that_fit(row_bytes):
            self._held = [batch._replace(blocks=list(batch.blocks)) for batch in self]
            self._held = [_merged(group) for group in _groups(self._held, 2048)]

    @classmethod
    def of(cls, network: Network, training: Training) -> Self:
        """Take the gradients of the training loss, over all the outputs."""
        is_one = network.model.n_outputs == 1
        targets = training.targets if is_one else training.labels.astype(np.float64)
        return cls(network, training.inputs, targets, training.weights)

    @property
    def is_held(self) -> bool:
        """Whether iterating costs no pass through the network."""
        return self._held is not None

    def __iter__(self) -> Iterator[Batch]:
        if self._held is not None:
            return iter(self._held)
        return (self._batch(*each) for each in with_rows(self.network, self.inputs))

    def _batch(self, rows: slice, run: Pass) -> Batch:
        seed, forces, alignments = row_forces(run, self.targets[rows])
        return Batch(rows, run.blocks(seed), forces, alignments)


def _groups(batches: list[Batch], size: int) -> Iterator[list[Batch]]:
    for _, group in groupby(batches, lambda batch: batch.rows.start // size):
        yield list(group)


def _merged(batches: list[Batch]) -> Batch:
    rows, blocks, forces, alignments = zip(*batches, strict=True)
    return Batch(
        slice(rows[0].start, rows[-1].stop),
        list(map(joined, zip(*blocks, strict=True))),
        stack(forces),
        stack(alignments),
    )


class Probe(Protocol):
    """One layer's part of some queries' gradients, times an inverse curvature."""

    def flatten(self) -> Matrix:
        """Return the (queries, parameters) values."""

    def products(self, other: Outer) -> Array:
        """Return (queries, rows) dot products with training rows' gradients."""


class Flat(NamedTuple):
    """A `Probe` that has no factors."""

    values: Matrix

    def flatten(self) -> Matrix:
        return self.values

    def products(self, other: Outer) -> Array:
        return other.project(self.values)
