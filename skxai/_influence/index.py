"""An index of the training rows' gradients, which says which rows are worth scoring."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._utils.arrays import beside, concat, namespace, to_host, zeros
from .._utils.blocks import join_blocks, runs
from .._utils.topk import check_finite
from .._utils.typing import Array, DeviceArray
from .sketch import Sketch, sketch_width
from .terms import Queries, Term

#: Runs a function on blocks of row numbers, as `map_blocks` does.
Mapper = Callable[[Callable[[Array], Any], Array], Iterable[Any]]

# A row is scored if its estimate is within this many standard deviations of the top.
# A first round takes at most so many rows a side, or so many times as many as wanted.
_DEVIATIONS, _MAX_LISTED, _MAX_TIMES = 3, 64, 4
# Codes are turned into floats in tiles of this many, which stay in the cache.
_TILE_CELLS = 2**19


class Codes(NamedTuple):
    """Sketches in 8 bits. Each is `scales` times its `values`, of length `norms`."""

    values: DeviceArray
    scales: Array
    norms: Array


class Index:
    """Each row's weighted gradients, over all the terms, as one sketch."""

    def __init__(
        self, terms: Sequence[Term], seed: int, source: Mapper | Sequence[Array]
    ) -> None:
        """Build the index with a mapper, or take the arrays of a saved one."""
        self._terms, network = terms, terms[0].training.network
        width = sketch_width(network.shapes)
        self._like = network.asarray(np.zeros(0, network.dtype))
        self.sketches = [
            Sketch(network.shapes, t.curvature.whiteners, width, [seed, i], self._like)
            for i, t in enumerate(terms)
        ]
        if callable(source):
            self._codes = self._build(source, width)
        else:
            self._codes = Codes(network.asarray(source[0]), *source[1:])

    def _build(self, mapper: Mapper, width: int) -> Codes:
        n, start = len(self._terms[0].training.targets), 0
        byte = beside(self._like, np.zeros(0, np.int8))
        codes = Codes(zeros(byte, n, width), np.empty(n), np.empty(n))
        for block in mapper(self._encode, np.arange(n)):
            rows = slice(start, start := start + len(block.scales))
            for whole, part in zip(codes, block, strict=True):
                whole[rows] = part
        return codes

    def arrays(self) -> list[Array]:
        """Return what to save."""
        return list(map(to_host, self._codes))

    def _encode(self, rows: Array) -> Codes:
        def sketched(term: Term, sketch: Sketch) -> tuple[DeviceArray, Array]:
            found = [
                (
                    sketch(b.blocks, len(b.forces)),
                    term.row_weights(rows[b.rows], b.forces),
                )
                for b in term.training.take(rows)
            ]
            values, weights = map(concat, zip(*found, strict=True))
            return values, weights

        values, scales = _summed(map(sketched, self._terms, self.sketches))
        xp = namespace(values)
        steps = xp.max(xp.abs(values), axis=1) / 127
        values = xp.round(values / xp.where(steps > 0, steps, steps + 1)[:, None])
        scales = scales * to_host(steps)
        norms = scales * to_host(xp.linalg.vector_norm(values, axis=1))
        return Codes(xp.astype(values, xp.int8), scales, norms)

    def _estimates(self, queries: DeviceArray) -> Array:
        codes, xp = self._codes, namespace(queries)
        size = max(_TILE_CELLS // queries.shape[1], len(queries))
        tiles = (
            to_host(queries @ xp.astype(codes.values[rows], queries.dtype).T)
            for rows in runs(len(codes.scales), size)
        )
        return join_blocks(tiles, len(codes.scales), axis=1) * codes.scales

    def search(self, queries: Sequence[Queries], k: int) -> tuple[Array, Array, Array]:
        """Score the rows that may be among each query's `k` highest or lowest.

        `queries` has each term's gradients, with their sketches. The result is the
        queries' positions, the rows' positions and the exact scores of those pairs.
        """
        sketches, scales = _summed((each.sketches, each.forces) for each in queries)
        norms = to_host(namespace(sketches).linalg.vector_norm(sketches, axis=1))
        noise = self.sketches[0].variance ** 0.5 * self._codes.norms
        estimates = self._estimates(sketches)
        errors = np.maximum(np.outer(norms, noise), 1e-300)
        scores = np.full(estimates.shape, np.nan)

        def score(listed: Array) -> None:
            if listed.any():
                pairs, terms = (
                    np.nonzero(listed),
                    zip(self._terms, queries, strict=True),
                )
                each = [term.pair_scores(own, *pairs) for term, own in terms]
                scores[pairs] = check_finite(np.sum(each, axis=0))

        score(_plausible(estimates, errors, k) | _plausible(-estimates, errors, k))
        # Where the sketch is too coarse, more rows could still beat those scores.
        unscored, rivals = np.isnan(scores), np.zeros(scores.shape, dtype=bool)
        for sign in 1, -1:
            kth = -np.partition(-sign * scores, k - 1, axis=1)[:, k - 1 : k]
            bounds = (sign * estimates + _DEVIATIONS * errors) * scales[:, None]
            rivals |= (bounds > kth) & (noise > 0)
        score(rivals & unscored)
        asking, rows = np.nonzero(~np.isnan(scores))
        return asking, rows, scores[asking, rows]


def _summed(terms: Iterable[tuple[DeviceArray, Array]]) -> tuple[DeviceArray, Array]:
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


def _plausible(estimates: Array, errors: Array, k: int) -> Array:
    """Mask the entries that may be among the `k` largest of their line."""
    lines = np.arange(len(estimates))[:, None]
    best = np.argpartition(estimates, -k, axis=1)[:, -k:]
    with np.errstate(over="ignore"):
        shortfalls = (estimates[lines, best[:, :1]] - estimates) / errors
    limit = min(max(_MAX_LISTED, _MAX_TIMES * k), estimates.shape[1] - 1)
    cuts = np.partition(shortfalls, limit, axis=1)[:, limit : limit + 1]
    listed = shortfalls < np.minimum(cuts, _DEVIATIONS)
    listed[lines, best] = True
    return listed
