"""The rows that new ones are compared with, and the comparisons."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from ..._models import Model
from ..._models.compose.pipeline import unused_columns
from ..._models.links import other_classes
from ..._utils.blocks import runs
from ..._utils.typing import Array, Matrix, Rows
from .inputs import InputsTest, Pool
from .labels import Labelled, Probe
from .permutation import Draws, pvalue, strata
from .reading import Features, Reader
from .space import LANDMARKS, Nystroem, Space

# The first rows, up to this share and number, only learn: a space, and the probe. The
# others are then as fresh as new rows. Their number counts for more than a good probe.
_SEEN_SHARE, _MAX_SEEN = 1 / 4, 3000
# More reference rows than the first, and than the second for each new row, add little.
_ENOUGH_ROWS, _ROWS_FOR_EACH, _MAX_ROWS = 4000, 6, 20_000
_LABEL_LANDMARKS, _BLOCK_ROWS = 64, 2048
# Gamma, times the median squared distance.
_BANDWIDTH = 2.0
# A row that one side alone holds up to this many times may have been copied.
_MAX_COPIES = 10
_COLUMNS_KEPT = 10


class Reference:
    """Clean rows `X`. Their probabilities are given only if `model` never saw them."""

    def __init__(
        self,
        model: Model,
        X: Rows,
        targets: Array,
        seed: int,
        proba: Array | None = None,
    ) -> None:
        self._n_classes, self._n_rows, self._seed = (
            len(model.classes),
            len(targets),
            seed,
        )
        rows = np.random.default_rng(seed).permutation(len(targets))[:_MAX_ROWS]
        self._reader = Reader(X, unused_columns(model.steps))
        self._features, self._targets = self._reader(X, rows), targets[rows]
        self._hashes = self._features.hashes()
        self._proba = None if proba is None else proba[rows]
        self._seen = slice(min(int(np.ceil(_SEEN_SHARE * len(rows))), _MAX_SEEN))

    def test(
        self, X: Rows, targets: Array | None, proba: Array | None, draws: Draws
    ) -> dict[str, Any]:
        """Return the fields of a `GoodnessOfFit`."""
        new = self._reader(X)
        fields = self._test_inputs(self._pool(new, proba, 0), draws)
        if targets is None or proba is None:
            return fields
        start = self._seen.stop if self._proba is None else 0
        rows = self._labelled(self._pool(new, proba, start), targets, start)
        found = [
            (rows.reference_pvalue(kept, draws), rows.model_pvalue(kept, proba, draws))
            for kept in _with_and_without_copies(rows.hashes, rows.is_new)
        ]
        # Labels are clean if they follow either, so both must be rejected.
        return fields | {
            "labels_pvalue": max(map(max, found)),
            "calibration_pvalue": max(of_model for _, of_model in found),
            "labels_scores": other_classes(proba, targets),
        }

    def _test_inputs(self, pool: Pool, draws: Draws) -> dict[str, Any]:
        pvalues, tests = [], []
        for rows in _with_and_without_copies(pool.hashes, pool.is_new):
            tests.append(InputsTest(pool, rows, self._fit_space, draws))
            # Among many columns, the reference is two deviations unlucky in some.
            pvalues.append(pvalue(tests[-1].scores, 2 * pool.is_new[rows].mean()))
        test = tests[0]
        names, columns = self._reader.column_names(test.space.subjects), {}
        for i in np.argsort(-test.shifts, kind="stable"):
            if names[i] not in columns:
                columns[names[i]] = float(test.shifts[i])
        return {
            "inputs_pvalue": max(pvalues),
            "inputs_scores": test.witness(),
            "columns": dict(islice(columns.items(), _COLUMNS_KEPT)),
        }

    def discrepancy(self, X: Rows, targets: Array | None) -> float:
        """Estimate the squared MMD of the inputs, plus that of any labels' residuals.

        The kernels are the reference's alone, so that values can be compared.
        """
        draws, start = Draws(0, self._seed), self._seen.stop
        pool = self._pool(self._reader(X), None, start)
        order, kernel = draws.rng.permutation(len(pool.is_new)), self._kernel(LANDMARKS)
        total = draws.squared_distance(
            lambda rows: kernel(self._space.points(pool.features.take(rows))),
            strata(order, _BLOCK_ROWS),
            pool.is_new,
        )
        if targets is None:
            return total
        return total + self._labelled(pool, targets, start).discrepancy(order, draws)

    def _pool(self, new: Features, proba: Array | None, start: int) -> Pool:
        """Join the reference's rows from `start` to the new ones."""
        n_new = len(new.numbers)
        old = slice(start, start + max(_ENOUGH_ROWS, _ROWS_FOR_EACH * n_new))
        hashes = np.append(self._hashes[old], new.hashes())
        return Pool(
            Features.join([self._features.take(old), new]),
            np.arange(len(hashes)) >= len(hashes) - n_new,
            hashes,
            None
            if self._proba is None or proba is None
            else np.vstack([self._proba[old], proba]),
        )

    def _labelled(self, pool: Pool, targets: Array, start: int) -> Labelled:
        def by_block(function: Callable[[Matrix], Array]) -> Array:
            blocks = map(pool.features.take, runs(len(pool.is_new), 8 * _BLOCK_ROWS))
            return np.vstack([function(self._space.points(rows)) for rows in blocks])

        kernel = self._kernel(_LABEL_LANDMARKS)
        targets = np.append(self._targets[start:][: (~pool.is_new).sum()], targets)
        return Labelled(
            by_block(self._probe) if pool.proba is None else pool.proba,
            targets,
            by_block(lambda points: kernel(points)[0]),
            pool.hashes + targets,
            pool.is_new,
            is_seen=np.isin(pool.hashes, self._hashes[:start]),
        )

    def _fit_space(self, rows: Features) -> Space:
        # Columns made elsewhere may be a vocabulary of these very training rows, which
        # new rows lack part of. A word of ten rows would be in anyone's vocabulary.
        common = max(4, 10 * len(rows.numbers) / self._n_rows)
        return Space(rows, common if self._reader.is_vectorised else 2)

    @cached_property
    def _space(self) -> Space:
        return self._fit_space(self._features.take(self._seen))

    def _kernel(self, n_landmarks: int) -> Nystroem:
        landmarks = self._features.take(slice(min(n_landmarks, self._seen.stop)))
        return Nystroem(self._space.points(landmarks), (_BANDWIDTH,))

    @cached_property
    def _probe(self) -> Probe:
        points = self._space.points(self._features.take(self._seen))
        return Probe(points, self._targets[self._seen], self._n_classes, self._seed)


def _with_and_without_copies(hashes: Array, is_new: Array) -> Iterator[Array]:
    """Yield the positions of all rows, and then of those left without copies.

    Equal rows may be separate draws, which a permutation test allows for, or made by
    oversampling or a join, which it takes for a cluster that the other side lacks.
    The data cannot tell which, so a test must reject under both readings.
    """
    yield np.arange(len(hashes))
    groups = np.unique(hashes, return_inverse=True)[1]
    sides = [np.flatnonzero(is_side) for is_side in (~is_new, is_new)]
    counts = [np.bincount(groups[rows], minlength=groups.max() + 1) for rows in sides]
    kept, has_copies = [], False
    for rows, own, other in zip(sides, counts, counts[::-1], strict=True):
        # A row that both sides hold, or one holds very often, may be a common one. It
        # is thinned only as much as the others are.
        is_rare = (own > 0) & (own <= _MAX_COPIES) & (other == 0)
        # Rows that are equal by chance pair up across the sides as often as within.
        is_small = own + other <= 2 * _MAX_COPIES
        within = own[is_small] @ (own - 1)[is_small] / len(rows)
        across = own[is_small] @ other[is_small] / other.sum()
        has_copies |= within > 1.5 * across + 0.05
        copies = own[is_rare].mean() if is_rare.any() else 1
        quotas = np.where(is_rare, 1, np.maximum(np.rint(own / copies), 1))
        rows = rows[np.argsort(groups[rows], kind="stable")]
        ranks = np.arange(len(rows)) - (np.cumsum(own) - own)[groups[rows]]
        kept.append(rows[ranks < quotas[groups[rows]]])
    if has_copies:
        yield np.concatenate(kept)
