"""The gradients of a network's training rows and queries."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit
from tqdm.auto import tqdm

from .._models.layers import Network, Outer, Pass, joined
from .._models.links import log_odds, log_odds_gradient
from .._models.training import Training
from .._utils.blocks import rows_that_fit
from .._utils.rows import n_rows, stack, take
from .._utils.typing import Array, Rows

# Near a probability of 1, a loss's slope that is smaller is rounding error.
_SMALLEST_FORCE = 1e-12


def with_rows(
    network: Network, inputs: Rows, progress: str | None = None
) -> Iterator[tuple[slice, Pass]]:
    """Yield each batch's forward pass with its positions, under any `progress` bar."""
    start = 0
    bar = tqdm(desc=progress, total=n_rows(inputs), unit="row") if progress else None
    with nullcontext() if bar is None else bar:
        for run in network.passes(inputs):
            yield slice(start, start := start + len(run.outputs)), run
            if bar is not None:
                bar.update(len(run.outputs))


def margin_seed(run: Pass, targets: Array) -> Array:
    """Return the seed of the targets' log-odds, or of a regressor's predictions."""
    if run.outputs.shape[1] == 1:
        return run.seed(np.ones_like(run.outputs))
    return run.seed(log_odds_gradient(run.outputs, targets))


def row_forces(run: Pass, targets: Array) -> tuple[Array, Array]:
    """Split minus the loss's seed into one as long as the margin's, and a force.

    The force is in double precision, so a confident row's gradient cannot underflow.
    """
    downhill = -run.loss_seed(targets)
    if targets.ndim > 1:  # the loss of several outputs, which has no one margin
        forces = np.linalg.norm(downhill, axis=1)
        return downhill / np.maximum(forces, 1e-300)[:, None], forces
    upward = margin_seed(run, targets)
    # Raw outputs that are probabilities cannot all rise, so that part has no length.
    is_shared = upward.shape[1] == run.outputs.shape[1] > 1
    up, down = (
        np.linalg.norm(s - s.mean(axis=1, keepdims=True) * is_shared, axis=1)
        for s in (upward, downhill)
    )
    up = np.where(up > 0, up, 1)
    forces, is_known = down / up, down > 0
    if run.outputs.shape[1] > 1:
        error = expit(-log_odds(run.outputs, targets))
        is_rounded = np.maximum(forces, error) < _SMALLEST_FORCE
        forces, is_known = np.where(is_rounded, error, forces), is_known & ~is_rounded
    upward[is_known] = downhill[is_known] / forces[is_known, None]
    return upward, forces


class Batch(NamedTuple):
    """Rows' gradients, each `forces` times its `blocks`.

    Of minus a cross-entropy, the blocks are the gradient of the label's log-odds, and
    the force is 1 - p. Keeping them apart lets rows be reweighted after the fact.
    """

    rows: slice
    blocks: Iterable[Outer]
    forces: Array
    targets: Array


def batches(
    network: Network,
    inputs: Rows,
    targets: Array | None,
    *,
    on_loss: bool,
    progress: str | None = None,
) -> Iterator[Batch]:
    """Yield the gradients of minus the loss, or of the margin, at any `targets`."""
    for rows, run in with_rows(network, inputs, progress):
        own = run.predicted() if targets is None else targets[rows]
        if on_loss:
            seed, forces = row_forces(run, own)
        else:
            seed, forces = margin_seed(run, own), np.ones(len(own))
        yield Batch(rows, run.blocks(seed), forces, own)


class TrainingGradients:
    """The training rows' gradients: held if their factors are small, else streamed."""

    def __init__(
        self,
        network: Network,
        inputs: Rows,
        targets: Array,
        weights: Array,
        verbose: int = 0,
    ) -> None:
        self.network, self.inputs = network, inputs
        self.targets, self.weights, self.verbose = targets, weights, verbose
        self._held: list[Batch] | None = None

    @classmethod
    def of(cls, network: Network, training: Training, verbose: int = 0) -> Self:
        """Take the gradients of the training loss, over all the outputs."""
        gradients = cls(
            network, training.inputs, training.loss_targets, training.weights, verbose
        )
        row_bytes = 8 * sum(map(sum, network.shapes))
        is_small = len(training.targets) <= rows_that_fit(row_bytes)
        if is_small and max(network.positions) == 1:
            streamed = gradients.shown("gradients")
            held = (batch._replace(blocks=list(batch.blocks)) for batch in streamed)
            groups = groupby(held, lambda batch: batch.rows.start // 2048)
            gradients._held = [_merged(list(group)) for _, group in groups]
        return gradients

    @property
    def is_held(self) -> bool:
        """Whether iterating costs no pass through the network."""
        return self._held is not None

    def take(self, rows: Array) -> "TrainingGradients":
        """Return the streamed gradients of some of the rows."""
        return TrainingGradients(
            self.network,
            take(self.inputs, rows),
            self.targets[rows],
            self.weights[rows],
            self.verbose,
        )

    def shown(self, title: str | None) -> Iterator[Batch]:
        """Yield the batches. If `verbose`, a pass has a progress bar of this title."""
        if self._held is not None:
            return iter(self._held)
        progress = title if self.verbose else None
        return batches(
            self.network, self.inputs, self.targets, on_loss=True, progress=progress
        )

    def __iter__(self) -> Iterator[Batch]:
        return self.shown(None)


def _merged(group: list[Batch]) -> Batch:
    rows, blocks, forces, targets = zip(*group, strict=True)
    return Batch(
        slice(rows[0].start, rows[-1].stop),
        list(map(joined, zip(*blocks, strict=True))),
        stack(forces),
        stack(targets),
    )
