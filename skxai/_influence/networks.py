"""Scores for networks: a query's gradient, an inverse curvature, a row's gradient."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
from scipy.special import log_expit, softmax

from .._models import Model
from .._models.layers import Network
from .._models.links import log_odds, misfits, per_class
from .._models.training import Training
from .._utils.arrays import to_host
from .._utils.blocks import join_blocks, rows_that_fit, runs
from .._utils.rows import n_rows, stack, take
from .._utils.typing import Array, Rows
from .curvature import Kronecker
from .engine import Engine
from .index import Index
from .sketch import Sketch
from .terms import Queries, Term


class NetworkEngine(Engine):
    """A weighted sum of terms, which are networks of one architecture."""

    verifies_rows = False
    #: Shortlists rows for `top_rows`.
    index: Index | None = None

    def __init__(
        self, model: Model, training: Training, terms: Sequence[Term], units: str
    ) -> None:
        self._model, self._training = model, training
        self.terms, self.units = terms, units
        self._network = network = terms[0].training.network
        if any(term.training.network.shapes != network.shapes for term in terms):
            raise ValueError("The copies of the net must all have the same layers.")
        self.layers, self.doubt = network.names, network.doubt
        term_bytes = network.dtype.itemsize * terms[0].curvature.query_size
        self.query_bytes = (len(terms) + 1) * term_bytes  # a batch is held twice

    def precomputed(self) -> dict[str, Any]:
        """Return the index and the curvature that it was built under, as arrays."""
        if self.index is None:
            return {}
        whiteners = [
            [list(map(to_host, sides)) for sides in term.curvature.whiteners]
            for term in self.terms
            if isinstance(term.curvature, Kronecker)
        ]
        layers = described(self._network)
        return {"layers": layers, "index": self.index.state(), "whiteners": whiteners}

    def _queries(
        self, inputs: Rows, targets: Array | None, sketches: Iterable[Sketch | None]
    ) -> list[Queries]:
        """Return each term's gradients, at the model's own predictions by default."""
        if targets is None and self._network.model is not self._model:
            targets = self._model.predict(inputs)
        found = []
        for term, sketch in zip(self.terms, sketches, strict=False):
            found.append(term.queries(inputs, targets, sketch))
            targets = found[0].targets
        return found

    def scores(
        self, inputs: Rows, targets: Array | None
    ) -> tuple[Array, Iterator[Array]]:
        queries = self._queries(inputs, targets, repeat(None))
        return queries[0].targets, reduce(_added, map(Term.tiles, self.terms, queries))

    @property
    def shortlist_size(self) -> int:
        """The number of queries to give `top_rows` at once."""
        search_bytes = 48 * len(self._training.targets)
        return min(2048, rows_that_fit(self.query_bytes + search_bytes))

    def top_rows(self, inputs: Rows, targets: Array | None, k: int) -> dict[str, Array]:
        """Score the index's shortlist exactly, and keep its `k` highest and lowest."""
        assert self.index is not None
        queries = self._queries(inputs, targets, self.index.sketches)
        asking, rows, scores = self.index.search(queries, k)
        fields = {"labels": (targets := queries[0].targets)}
        firsts = np.searchsorted(asking, np.arange(len(targets)))[:, None] + range(k)
        for prefix, sign in ("", -1), ("opposing_", 1):
            top = np.lexsort((sign * scores, asking))[firsts]
            fields |= {f"{prefix}indices": rows[top], f"{prefix}scores": scores[top]}
        return fields

    def outputs(self, inputs: Rows) -> Array:
        """Return each class's log-odds (of two, the second's), or the prediction."""
        passes = self._network.passes(inputs)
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

    def effects(self, inputs: Rows, output: int) -> Array:
        n, blocks = len(self._training.targets), []
        for run in runs(n_rows(inputs), self.block_size):
            targets = np.full(run.stop - run.start, self._classes[output])
            scores = join_blocks(self.scores(take(inputs, run), targets)[1], n, axis=1)
            blocks.append(scores)
        return stack(blocks)

    def paired_scores(self, inputs: Rows, targets: Array, rows: Array) -> Array:
        scores = np.zeros(len(rows))
        for run in runs(len(rows), self.block_size):
            asked = self._queries(take(inputs, run), targets[run], repeat(None))
            for term, queries in zip(self.terms, asked, strict=True):
                own = np.arange(len(queries.targets))
                scores[run] += term.pair_scores(queries, own, rows[run])
        return scores

    def paired_effects(self, inputs: Rows, rows: Array) -> Array:
        classes = (np.full(len(rows), k) for k in self._classes)
        return np.column_stack([self.paired_scores(inputs, k, rows) for k in classes])

    def pooled_effects(self, inputs: Rows, pooling: Array) -> Array:
        n = len(self._training.targets)
        each = (t.tiles(t.pooled(inputs, self._classes, pooling)) for t in self.terms)
        return np.sum([join_blocks(tiles, n, axis=1) for tiles in each], axis=0)

    def find_fault(self, model: Model) -> str:
        # A checkpoint or a copy has outputs of its own.
        if self._network.fault or self._network.model is not model:
            return self._network.fault
        method = model.methods[-1]
        found = self.respond(self.outputs(model.probe), method)
        return model.compare(found, model.respond(model.probe, method), method)

    def self_influence(self) -> Array:
        each = [term.self_influence(self._training.targets) for term in self.terms]
        return np.sum(each, axis=0)

    def mislabel_scores(self) -> Array:
        # Self-influence finds fewer wrong labels than this, unless a net fits them all.
        each = []
        for training in (term.training for term in self.terms):
            passes = training.network.passes(training.inputs)
            outputs = stack([run.outputs for run in passes])
            each.append(misfits(outputs, self._training.targets))
        return np.mean(each, axis=0)

    def perturbation_influence(
        self, inputs: Rows, targets: Array, rows: Array, training: Rows
    ) -> Array:
        terms = []
        for term in self.terms:
            known, queries = term.training, term.queries(inputs, targets)
            layers = [probe.flatten() for probe in queries.probes]
            terms.append(
                [
                    [
                        -term.weight
                        * force
                        * known.weights[i]
                        * known.network.mixed_gradient(
                            take(training, np.array([j])), known.targets[[i]], vectors
                        )
                        for j, i in enumerate(rows)
                    ]
                    for force, *vectors in zip(queries.forces, *layers, strict=True)
                ]
            )
        return np.sum(terms, axis=0)


def described(network: Network) -> list[tuple[str, int, int]]:
    """List the layers, on whose order and shapes a saved index rests."""
    pairs = zip(network.names, network.shapes, strict=True)
    return [(name, *shape) for name, shape in pairs]


def _added(first: Iterator[Array], second: Iterator[Array]) -> Iterator[Array]:
    """Add two streams of tiles, which may split the rows differently."""
    right = next(second)
    for left in first:
        while right.shape[1] < (width := left.shape[1]):
            right = np.hstack([right, next(second)])
        yield left + right[:, :width]
        right = right[:, width:]
