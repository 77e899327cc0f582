"""Short summaries of whitened gradients, whose dot products estimate theirs.

A count sketch (Charikar, Chen and Farach-Colton 2002) adds each coordinate, under a
random sign, to one of m buckets. The dot product of two sketches is unbiased, with a
standard deviation of about |u| |v| / √m. In a large net, wide layers first have their
two factors projected at random, so that no row's whole gradient is ever formed.

Layers that hold much of |v| in few numbers are kept as their factors instead, and add
no noise. Such are dense layers, embeddings, and a last block that only one token reads.
"""

from collections.abc import Iterable, Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np

from .._models.layers import Flat, Outer, Probe
from .._utils.arrays import beside, concat, namespace, to_host, zeros
from .._utils.blocks import runs
from .._utils.rows import spaced
from .._utils.typing import Array, DeviceArray
from .curvature import Curvature, GaussNewton, Sides
from .gradients import TrainingGradients

# The bytes for each row's summary, less those of its scales.
_BUDGETS = tuple(2**power - 16 for power in range(12, 17))
_PARAMETERS_PER_BYTE, _PROJECTED_PER_BUCKET = 12, 80
_SIDES = 4096, 2048, 1024, 512, 384, 256, 192, 128, 96, 64
_SAMPLE_ROWS = 48

Shape = tuple[int, int]


class Layout(NamedTuple):
    """How a row's bytes are spent."""

    #: The positions of the layers that are kept as factors.
    kept: list[int]
    #: The number of buckets for all the others.
    width: int


def choose_layout(
    training: TrainingGradients, curvature: Curvature, n_terms: int
) -> Layout:
    """Keep the layers that leave the least noise, judged on a few rows."""
    sizes = np.array([a * d for a, d in training.network.shapes])
    is_enough = (b for b in _BUDGETS if b * _PARAMETERS_PER_BYTE >= sizes.sum())
    budget, kept = next(is_enough, _BUDGETS[-1]), np.zeros(0, np.intp)
    # Under a full curvature, a query has no factors.
    if n_terms * sizes.sum() > budget and not isinstance(curvature, GaussNewton):
        shares, costs = _measure(training, curvature.whiteners)
        order = np.argsort(-shares / costs, kind="stable")
        left = budget - n_terms * np.append(0, costs[order].cumsum())
        rest = np.append(shares[order][::-1].cumsum()[::-1], 0)
        n_kept = np.argmin(rest[left > 2] ** 2 / left[left > 2])
        budget, kept = int(left[n_kept]), np.sort(order[:n_kept])
    needed = n_terms * int(sizes.sum() - sizes[kept].sum())
    return Layout(kept.tolist(), max(needed, 1) if needed <= budget else _prime(budget))


def _measure(
    training: TrainingGradients, whiteners: Sequence[Sides]
) -> tuple[Array, Array]:
    """Return each layer's mean share of a squared norm, and its factors' bytes."""
    trained = np.flatnonzero(training.weights)
    sample = training.take(trained[spaced(len(trained), _SAMPLE_ROWS)])
    squares, costs = [], np.zeros(len(whiteners))
    for batch in sample:
        own = []
        for i, (block, sides) in enumerate(zip(batch.blocks, whiteners, strict=True)):
            block = block.unpadded().transformed(*sides)
            own.append(block.paired_products(block))
            n_numbers = block.inputs.shape[1] + block.shape[1] + 8  # with the scales
            costs[i] += 2 * n_numbers * int(block.active.sum())
        squares.append(namespace(own[0]).stack(own))
    norms = to_host(concat(squares, axis=1)).astype(float).clip(0)
    shares = (norms / np.maximum(norms.sum(axis=0), 1e-300)).mean(axis=1)
    return shares, 1.1 * costs / norms.shape[1]  # the other rows may be longer


def _prime(limit: int) -> int:
    """Return the largest one up to `limit`, with which no layer's columns line up."""
    candidates = range(limit, 1, -1)
    return next(n for n in candidates if all(n % d for d in range(2, isqrt(n) + 1)))


def _projected(shapes: Sequence[Shape], width: int) -> list[Shape]:
    """Narrow the large layers' factors, until few numbers go to each bucket."""
    found = list(shapes)
    for side in _SIDES:
        if sum(a * d for a, d in found if a > 1) <= _PROJECTED_PER_BUCKET * width:
            break
        found = [
            (min(a, side), min(d, side)) if a > 1 and a * d > side**2 else (a, d)
            for a, d in shapes
        ]
    return found


class Summaries(NamedTuple):
    """Some rows' whitened gradients."""

    #: The (rows, width) count sketches.
    buckets: DeviceArray
    #: The layers that are kept whole.
    factors: list[Outer]


class Sketch:
    """A seeded linear map from one term's gradients to their `Summaries`."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        whiteners: Sequence[Sides],
        layout: Layout,
        seed: int,
        term: int,
        like: DeviceArray,
    ) -> None:
        # Saved indexes rest on these numbers, and only this generator never changes.
        self._rng, self._like = np.random.RandomState([seed, term]), like
        self._kept, self.width = layout
        shapes = [(0, 0) if i in self._kept else s for i, s in enumerate(shapes)]
        narrowed = _projected(shapes, self.width)
        self._sides = [
            tuple(map(self._side, *layer))
            for layer in zip(whiteners, shapes, narrowed, strict=True)
        ]
        self._signs = [beside(like, self._draw(a * d)) for a, d in narrowed]
        # The terms' sketches are summed, so each goes on where the last one ended.
        size = sum(map(len, self._signs))
        self._start = term * size % self.width
        #: The variance of an estimate with the earlier terms, as a share of |u|² |v|².
        self.variance = ((term + 1) * size > self.width) / self.width
        if sides := [min(n) for n, s in zip(narrowed, shapes, strict=True) if n != s]:
            self.variance += 1 / (4 * sum(sides))

    def _draw(self, *shape: int) -> Array:
        return self._rng.randint(2, size=shape, dtype=np.int8) * np.float32(2) - 1

    def _side(
        self, whitener: DeviceArray | None, width: int, narrowed: int
    ) -> DeviceArray | None:
        if narrowed == width:
            return whitener
        projection = beside(self._like, self._draw(width, narrowed) / narrowed**0.5)
        if whitener is None:
            return projection
        is_diagonal = whitener.ndim == 1
        return whitener[:, None] * projection if is_diagonal else whitener @ projection

    def __call__(
        self, blocks: Iterable[Outer], n_rows: int, probes: Sequence[Probe] = ()
    ) -> Summaries:
        """Summarise rows, or queries whose preconditioned gradients are `probes`."""
        found = Summaries(zeros(self._like, n_rows, self.width), [])
        start, dtype = self._start, self._like.dtype
        for i, block in enumerate(blocks):
            sides, signs = self._sides[i], self._signs[i]
            if i in self._kept:
                found.factors.append(block.astype(dtype).unpadded().transformed(*sides))
                continue
            # Where rows are not whitened, the probe is their counterpart.
            is_plain = sides[0] is None and sides[1] is None
            if is_plain and probes and isinstance(probes[i], Flat):
                source = probes[i]
            else:
                source = block.astype(dtype).transformed(*sides)
            for rows in runs(n_rows, 2**20 // len(signs)):  # which stay in the cache
                flat = namespace(signs).astype(
                    source.take(rows).flatten(), dtype, copy=isinstance(source, Flat)
                )
                flat *= signs
                _fold(flat, found.buckets[rows], start)
            start = (start + len(signs)) % self.width
        return found


def _fold(values: DeviceArray, buckets: DeviceArray, start: int) -> None:
    """Add columns to the buckets in turn, from bucket `start` round and round."""
    (n, size), width = values.shape, buckets.shape[1]
    head = min(size, width - start)
    n_turns, tail = divmod(size - head, width)
    buckets[:, start : start + head] += values[:, :head]
    if n_turns:
        buckets += values[:, head : size - tail].reshape(n, n_turns, width).sum(axis=1)
    if tail:
        buckets[:, :tail] += values[:, size - tail :]
