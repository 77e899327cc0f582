"""An index of the training rows' gradients, which says which rows are worth scoring."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._utils.arrays import beside, concat, namespace, to_host, zeros
from .._utils.topk import check_finite
from .._utils.typing import Array, DeviceArray
from .codes import Buckets, Factors, summed
from .sketch import Layout, Sketch, choose_layout
from .terms import Queries, Term

#: Runs a function on blocks of row numbers, as `map_blocks` does.
Mapper = Callable[[Callable[[Array], Any], Array], Iterable[Any]]

# A row is scored if its estimate is within this many standard deviations of the top.
# A first round takes at most so many rows a side, or so many times as many as wanted.
_DEVIATIONS, _MAX_LISTED, _MAX_TIMES = 2.5, 16, 3
# The relative error that rounding may leave in an estimate.
_ROUNDING = 1e-3


class Index:
    """Each row's weighted gradients: a sketch for all the terms, and their factors."""

    def __init__(
        self, terms: Sequence[Term], seed: int, source: Mapper | Mapping[str, Any]
    ) -> None:
        """Build the index with a mapper, or take the `state` of a saved one."""
        self._terms, last, network = terms, terms[-1], terms[-1].training.network
        self._like = network.asarray(np.zeros(0, network.dtype))
        if callable(source):
            self._layout = choose_layout(last.training, last.curvature, len(terms))
        else:
            self._layout = Layout(source["kept"], source["width"])
        self.sketches = [
            Sketch(
                network.shapes, t.curvature.whiteners, self._layout, seed, i, self._like
            )
            for i, t in enumerate(terms)
        ]
        if callable(source):
            self._buckets, self._factors = self._build(source)
            return
        values, *rest = source["buckets"]
        self._buckets = Buckets(network.asarray(values), *rest)
        self._factors = [
            Factors(network.asarray(inputs), network.asarray(deltas), *rest)
            for inputs, deltas, *rest in source["factors"]
        ]

    def state(self) -> dict[str, Any]:
        """Return what to save."""
        return self._layout._asdict() | {
            "buckets": list(map(to_host, self._buckets)),
            "factors": [list(map(to_host, each)) for each in self._factors],
        }

    def _build(self, mapper: Mapper) -> tuple[Buckets, list[Factors]]:
        n, start, factors = len(self._terms[0].training.targets), 0, []
        byte = beside(self._like, np.zeros(0, np.int8))
        buckets = Buckets(zeros(byte, n, self._layout.width), np.empty(n), np.empty(n))
        for block, own in mapper(self._encode, np.arange(n)):
            rows = slice(start, start := start + len(block.scales))
            for whole, part in zip(buckets, block, strict=True):
                whole[rows] = part
            factors.append(own)
        return buckets, list(map(_joined, zip(*factors, strict=True)))

    def _encode(self, rows: Array) -> tuple[Buckets, list[Factors]]:
        factors: list[Factors] = []

        def sketched(term: Term, sketch: Sketch) -> tuple[DeviceArray, Array]:
            found = []
            for batch in term.training.take(rows):
                weights = term.row_weights(rows[batch.rows], batch.forces)
                buckets, blocks = sketch(batch.blocks, len(weights))
                found.append(
                    [buckets, weights, *(Factors.of(b, weights) for b in blocks)]
                )
            values, scales, *layers = zip(*found, strict=True)
            factors.extend(map(_joined, layers))
            return concat(values), concat(scales)

        each = map(sketched, self._terms, self.sketches)
        return Buckets.of(each, self.sketches[-1].variance), factors

    def estimates(self, queries: Sequence[Queries]) -> tuple[Array, Array]:
        """Return (queries, rows) estimates of the scores, and their standard errors.

        `queries` has each term's gradients, with their summaries.
        """
        own = [(each.summaries, each.forces) for each in queries if each.summaries]
        sketches, scales = summed((s.buckets, forces) for s, forces in own)
        estimates = self._buckets.products(sketches) * scales[:, None]
        blocks = [(block, forces) for s, forces in own for block in s.factors]
        for factors, (block, forces) in zip(self._factors, blocks, strict=True):
            estimates += factors.products(block) * forces[:, None]
        norms = to_host(namespace(sketches).linalg.vector_norm(sketches, axis=1))
        errors = np.outer(scales * norms, self._buckets.noise)
        return estimates, errors + _ROUNDING * np.abs(check_finite(estimates))

    def search(self, queries: Sequence[Queries], k: int) -> tuple[Array, Array, Array]:
        """Score the rows that may be among each query's `k` highest or lowest.

        The result is the queries' positions, the rows' positions and the exact scores
        of those pairs.
        """
        estimates, errors = self.estimates(queries)
        scores = np.full(estimates.shape, np.nan)

        def score(listed: Array) -> None:
            if listed.any():
                pairs = np.nonzero(listed)
                terms = zip(self._terms, queries, strict=True)
                each = [term.pair_scores(own, *pairs) for term, own in terms]
                scores[pairs] = check_finite(np.sum(each, axis=0))

        score(_plausible(estimates, errors, k) | _plausible(-estimates, errors, k))
        # Where the sketch is too coarse, more rows could still beat those scores.
        errors *= _DEVIATIONS * _understatement(scores - estimates, errors)
        rivals = np.zeros(scores.shape, dtype=bool)
        for sign in 1, -1:
            kth = -np.partition(-sign * scores, k - 1, axis=1)[:, k - 1 : k]
            rivals |= sign * estimates + errors > kth
        score(rivals & np.isnan(scores))
        asking, rows = np.nonzero(~np.isnan(scores))
        return asking, rows, scores[asking, rows]


def _joined(parts: Sequence[Factors]) -> Factors:
    return Factors(*map(concat, zip(*parts, strict=True)))


def _understatement(misses: Array, errors: Array) -> Array:
    """Return how many times the errors are too small, by each query's exact scores.

    Their formula is for gradients that are spread over many coordinates and layers.
    """
    lines, rows = np.nonzero(~np.isnan(misses) & (errors > 0))
    squares = np.square(misses[lines, rows] / errors[lines, rows])
    total, count = (np.bincount(lines, w, len(misses)) for w in (squares, None))
    return np.sqrt(total / count.clip(1)).clip(1)[:, None]


def _plausible(estimates: Array, errors: Array, k: int) -> Array:
    """Mask the entries that may be among the `k` largest of their line."""
    lines = np.arange(len(estimates))[:, None]
    best = np.argpartition(estimates, -k, axis=1)[:, -k:]
    with np.errstate(all="ignore"):
        shortfalls = (estimates[lines, best[:, :1]] - estimates) / errors
    limit = min(max(_MAX_LISTED, _MAX_TIMES * k), estimates.shape[1] - 1)
    cuts = np.partition(shortfalls, limit, axis=1)[:, limit : limit + 1]
    listed = shortfalls < np.fmin(cuts, _DEVIATIONS)
    listed[lines, best] = True
    return listed
