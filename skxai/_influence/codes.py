"""The training rows' summaries, rounded to small integers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._models.layers import Outer
from .._utils.arrays import beside, namespace, to_host
from .._utils.blocks import join_blocks, runs
from .._utils.typing import Array, DeviceArray

# Integers are turned into floats in tiles of this many, which stay in the cache.
_TILE_CELLS = 2**19


def _rounded(values: DeviceArray, dtype: Any) -> tuple[DeviceArray, Array]:
    """Return each line as integers, and the step between them."""
    xp = namespace(values)
    steps = xp.max(xp.abs(values), axis=1) / xp.iinfo(dtype).max
    values = xp.round(values / xp.where(steps > 0, steps, steps + 1)[:, None])
    return xp.astype(values, dtype), to_host(steps).astype(float)


class Buckets(NamedTuple):
    """Count sketches in 8 bits."""

    values: DeviceArray
    #: What a row's values count by.
    scales: Array
    #: The standard deviation of a row's estimate, for a query of length 1.
    noise: Array

    @classmethod
    def of(cls, terms: Iterable[tuple[DeviceArray, Array]], variance: float) -> Self:
        """Round the weighted sum of each term's sketches."""
        values, scales = summed(terms)
        xp = namespace(values)
        norms = to_host(xp.linalg.vector_norm(values, axis=1)).astype(float)
        values, steps = _rounded(values, xp.int8)
        noise = scales * np.sqrt(variance * norms**2 + steps**2 / 12)
        return cls(values, scales * steps, noise)

    def products(self, queries: DeviceArray) -> Array:
        """Return the (queries, rows) dot products."""
        xp, n = namespace(queries), len(self.scales)
        tiles = (
            to_host(queries @ xp.astype(self.values[rows], queries.dtype).T)
            for rows in runs(n, max(_TILE_CELLS // queries.shape[1], len(queries)))
        )
        return join_blocks(tiles, n, axis=1) * self.scales


class Factors(NamedTuple):
    """One layer's factors in 16 bits, at the positions that have a gradient."""

    inputs: DeviceArray
    deltas: DeviceArray
    #: What each position's outer product counts by, within its row.
    steps: Array
    #: For each row, its number of positions and what their sum counts by.
    counts: Array
    scales: Array

    @classmethod
    def of(cls, block: Outer, weights: Array) -> Self:
        """Round the gradients of rows that have these weights."""
        xp, active = namespace(block.deltas), block.active
        inputs = block.inputs_by_row[active]
        deltas, steps = _rounded(block.deltas[active], xp.int16)
        if xp.isdtype(inputs.dtype, "real floating"):  # and not an embedding's indices
            inputs, own = _rounded(inputs, xp.int16)
            steps *= own
        counts = to_host(active.sum(axis=1))
        largest = np.maximum.reduceat(steps, counts.cumsum() - counts).clip(1e-300)
        steps = (steps / largest.repeat(counts)).astype(np.float32)
        return cls(inputs, deltas, steps, counts, weights * largest)

    def products(self, queries: Outer) -> Array:
        """Return the (queries, rows) dot products."""
        xp, n, ends = namespace(self.deltas), len(self.counts), self.counts.cumsum()
        starts, width = ends - self.counts, self.inputs.shape[1] + self.deltas.shape[1]

        def tile(rows: slice) -> Array:
            own = slice(starts[rows.start], ends[rows.stop - 1])
            inputs = xp.astype(self.inputs[own], queries.inputs.dtype)
            deltas = xp.astype(self.deltas[own], queries.deltas.dtype)[:, None]
            products = queries.products(replace(queries, inputs=inputs, deltas=deltas))
            ranks = np.arange(self.counts[rows].max())
            is_real = ranks < self.counts[rows, None]
            places = (starts[rows, None] - own.start + ranks) * is_real
            steps = beside(products, self.steps[own][places] * is_real)
            return to_host((products[:, beside(products, places)] * steps).sum(axis=2))

        size = _TILE_CELLS * n // (max(width, len(queries)) * ends[-1])
        return join_blocks(map(tile, runs(n, size)), n, axis=1) * self.scales


def summed(terms: Iterable[tuple[DeviceArray, Array]]) -> tuple[DeviceArray, Array]:
    """Sum each term's weighted sketches, as sketches times scales.

    The weights themselves may be far too small for single precision.
    """
    total: DeviceArray = 0
    scales: Array = np.full(1, np.finfo(float).tiny)
    for values, weights in terms:
        earlier, scales = scales, np.maximum(scales, np.abs(weights))
        total = total * beside(values, earlier / scales)[:, None]
        total = total + values * beside(values, weights / scales)[:, None]
    return total, scales
