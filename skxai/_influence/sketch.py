"""Short vectors whose dot products estimate those of whitened gradients.

A count sketch (Charikar, Chen and Farach-Colton 2002) adds each coordinate, under a
random sign, to one of m buckets. The dot product of two sketches is unbiased, with a
standard deviation of about |u| |v| / √m. In a large net, wide layers first have their
two factors projected at random, so that no row's whole gradient is ever formed.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from .._models.layers import Outer
from .._utils.arrays import beside, zeros
from .._utils.blocks import runs
from .._utils.typing import Array, DeviceArray
from .curvature import Sides

# Primes, so that no layer's columns line up with the buckets. With 16 more bytes a
# row, each stays within a power of two.
_WIDTHS = 4079, 8171, 16363, 32749, 65519
_PARAMETERS_PER_BUCKET, _PROJECTED_PER_BUCKET = 12, 32
_SIDES = 4096, 2048, 1024, 512, 384, 256, 192, 128, 96, 64

Shape = tuple[int, int]


def sketch_width(shapes: Sequence[Shape]) -> int:
    """Choose the number of buckets for layers of these shapes."""
    size = sum(a * d for a, d in shapes)
    wide_enough = (m for m in _WIDTHS if m * _PARAMETERS_PER_BUCKET >= size)
    return min(size, next(wide_enough, _WIDTHS[-1]))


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


class Sketch:
    """A seeded linear map from a network's gradients to `width` numbers."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        whiteners: Sequence[Sides],
        width: int,
        seed: Sequence[int],
        like: DeviceArray,
    ) -> None:
        # Saved indexes rest on these numbers, and only this generator never changes.
        self._rng, self._like = np.random.RandomState(seed), like
        self.width, narrowed = width, _projected(shapes, width)
        self._sides = [
            tuple(map(self._side, *layer))
            for layer in zip(whiteners, shapes, narrowed, strict=True)
        ]
        self._signs = [beside(like, self._draw(a * d)) for a, d in narrowed]
        # Sketches that are summed must not put the same parameter in the same bucket.
        self._start = int(self._rng.randint(width))
        #: The variance of an estimate, as a share of |u|² |v|².
        self.variance = 1 / width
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

    def __call__(self, blocks: Iterable[Outer], n_rows: int) -> DeviceArray:
        """Return the (rows, width) sketches."""
        total, start = zeros(self._like, n_rows, self.width), self._start
        for block, sides, signs in zip(blocks, self._sides, self._signs, strict=True):
            block = block.astype(total.dtype).transformed(*sides)
            for rows in runs(n_rows, 2**20 // len(signs)):  # which stay in the cache
                flat = block.take(rows).flatten()
                flat *= signs
                _fold(flat, total[rows], start)
            start = (start + len(signs)) % self.width
        return total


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
