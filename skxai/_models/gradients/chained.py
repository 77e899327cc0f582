"""Gradients by the chain rule, through wrappers to their trees, kernels and weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse
from scipy.special import softmax
from sklearn import preprocessing
from sklearn.utils.extmath import row_norms

from ..._utils.blocks import rows_that_fit, runs
from ..._utils.rows import n_rows, take
from ..._utils.typing import Array, Estimator, Rows
from .. import adapt
from ..base import Model
from ..capabilities import (
    HasBranches,
    HasDerivatives,
    HasInputGradients,
    HasMembers,
    Members,
)
from ..copying import thaw
from ..links import per_class
from ..sklearn.dense import DenseGradients
from .base import Differentiable, Gradients, Response
from .branches import NOISE
from .source import TableSource
from .table import TableEmbedding
from .trees import MAX_AXES, PROBA_FLOOR, TreeGradients

# The rows that place the trees' leaves, that choose a basis, and that prove the result.
_SAMPLE_ROWS, _BASIS_ROWS, _PROOF_ROWS = 2048, 64, 64
# Trees route rows fastest a column at a time, and keep a byte or two for each tree.
_TREE_ROWS, _TREE_ROW_BYTES = 2**17, 2**13
# The slopes of splits ignore that jumps end, so they overshoot where they are steep.
# They level off at this change of log p over one standard deviation of the noise.
_STEEPEST = 1.0


class NotDifferentiableError(Exception):
    """Some part of the model can only be called."""


@dataclass
class _Wrapper:
    """Members, and the function of them, which is differentiated by steps."""

    parts: list[Differentiable]
    members: Members

    def respond(self, inputs: Rows, method: str) -> Response:
        pairs = zip(self.parts, self.members.asked, strict=True)
        found = [part.respond(inputs, asked) for part, (_, asked) in pairs]
        combine = self.members.combine
        blurred = [each.blurred.astype(np.float64) for each in found]

        def pullback(weights: Array, basis: Array | None) -> Array:
            return reduce(
                np.add,
                (
                    each.pullback(self._by_response(blurred, i, weights), basis)
                    for i, each in enumerate(found)
                ),
            )

        # The small floor keeps the steps' rounding error from being magnified.
        floor = PROBA_FLOOR if self.members.step > 1e-6 else 1e-8
        values = combine([each.values for each in found])
        return Response(values, combine(blurred) + floor, pullback)

    def _by_response(self, responses: list[Array], i: int, weights: Array) -> Array:
        step, columns = self.members.step, []
        for shift in step * np.eye(responses[i].shape[1]):
            ahead, behind = (
                self.members.combine([*responses[:i], moved, *responses[i + 1 :]])
                for moved in (responses[i] + shift, responses[i] - shift)
            )
            columns.append(np.einsum("rc,rc->r", weights, ahead - behind) / (2 * step))
        return np.column_stack(columns)


@dataclass
class _Scaled:
    """A member behind scalers, which multiply the columns by `factors`."""

    model: Model
    part: Differentiable
    factors: Array | None

    def respond(self, inputs: Rows, method: str) -> Response:
        response = self.part.respond(self.model.prepare(inputs), method)
        if (factors := self.factors) is None:
            return response
        pullback = response.pullback

        def scaled(weights: Array, basis: Array | None) -> Array:
            if basis is None:
                return pullback(weights, None) * factors
            return pullback(weights, factors[:, None] * basis)

        return response._replace(pullback=scaled)


def _factors(step: Estimator) -> Array | float:
    """Return what a scaler multiplies the columns by."""
    step = thaw(step)
    if isinstance(step, preprocessing.MinMaxScaler):
        return step.scale_
    scalers = preprocessing.StandardScaler, preprocessing.RobustScaler
    if not isinstance(step, (*scalers, preprocessing.MaxAbsScaler)):
        raise NotDifferentiableError
    return 1.0 if step.scale_ is None else 1 / step.scale_


class ChainedGradients(TableSource):
    """Differentiates a classifier along the axes of `table`.

    It raises `NotDifferentiableError` unless it reproduces the probabilities.
    """

    def __init__(
        self, model: Model, inputs: Rows, table: TableEmbedding, seed: int
    ) -> None:
        super().__init__(model, table)
        self._is_all_trees, self._has_trees = True, False
        self._method = model.methods[-1] if model.methods else "predict"
        rows = np.random.default_rng(seed).permutation(n_rows(inputs))[:_SAMPLE_ROWS]
        sample = take(inputs, rows)
        self._root = self._build(model, self._method, sample, 1.0)

        proof = take(sample, slice(_PROOF_ROWS))
        own, expected = self._respond(proof)[0], model.proba(proof)
        # There is room for libsvm, which couples probabilities only roughly.
        error = np.abs(own - expected).max() if own.shape == expected.shape else np.inf
        if not error < 0.02:
            raise NotDifferentiableError
        self._is_exact = error < 1e-5
        if self._is_all_trees:
            self.rows_per_call = min(_TREE_ROWS, rows_that_fit(_TREE_ROW_BYTES))
        if len(table.spread) > MAX_AXES and (
            self._is_all_trees or sparse.issparse(inputs)
        ):
            self.basis = self._choose_basis(sample)

    def _build(
        self, model: Model, method: str, sample: Rows, factors: Array | float
    ) -> Differentiable:
        if not model.is_classifier or method not in model.methods:
            raise NotDifferentiableError
        if isinstance(model, HasMembers) and model.n_outputs == 1:
            members = model.members(method)
            parts = [self._member(*asked, sample, factors) for asked in members.asked]
            return _Wrapper(parts, members)
        if isinstance(model, HasBranches) and (branches := model.branches()):
            self._has_trees = True
            return TreeGradients(model, branches, self.table, sample, factors)
        self._is_all_trees, found = False, None
        if isinstance(model, HasDerivatives):
            found = model.derivatives()
        elif isinstance(model, HasInputGradients):
            source = model.input_gradients(sample, "input")
            found = source if isinstance(source, DenseGradients) else None
        # These take plain numbers, so the table's axes must be its columns.
        if found is None or self.table.is_discrete.any():
            raise NotDifferentiableError
        return found

    def _member(
        self, estimator: Estimator, method: str, sample: Rows, factors: Array | float
    ) -> Differentiable:
        model, sample = adapt(estimator, sample)
        if not model.steps:
            return self._build(model, method, sample, factors)
        own = np.ones(len(self.table.inverse))
        for step in model.steps:
            own = own * _factors(step)
        part = self._build(model, method, sample, factors * own)
        if isinstance(part, TreeGradients):  # which works in the table's units
            return _Scaled(model, part, None)
        if isinstance(part, _Wrapper):
            raise NotDifferentiableError
        return _Scaled(model, part, own)

    def _respond(
        self, inputs: Rows
    ) -> tuple[Array, Callable[[Array, Array | None], Array]]:
        """Return the probabilities, and the map from targets and a basis to slopes."""
        proba, blurred, pullback = self._root.respond(inputs, self._method)
        n_columns, is_proba = proba.shape[1], self._method == "predict_proba"
        if not is_proba:
            proba, blurred = (softmax(per_class(x), axis=1) for x in (proba, blurred))

        def slopes(targets: Array, basis: Array | None) -> Array:
            is_target = targets[:, None] == np.arange(proba.shape[1])
            if is_proba:
                return pullback(is_target / np.maximum(blurred, 1e-300), basis)
            return pullback((is_target - blurred)[:, -n_columns:], basis)

        return proba, slopes

    def _choose_basis(self, sample: Rows) -> Array:
        """Span some rows' gradients, or for trees take the axes that count most."""

        def directions(rows: slice) -> Array:
            proba, slopes = self._respond(take(sample, rows))
            found = slopes(proba.argmax(axis=1), None)
            return preprocessing.normalize(
                found / (np.abs(found).max(axis=1)[:, None] + 1e-30)
            )

        if not self._is_all_trees:
            left, lengths, _ = np.linalg.svd(directions(slice(_BASIS_ROWS)).T, False)
            return left[:, lengths >= 1e-8 * lengths[0]]
        width = len(self.table.spread)
        blocks = runs(min(n_rows(sample), 4 * _BASIS_ROWS), 2**24 // width)
        energy = np.sum(
            [np.square(directions(rows)).sum(axis=0) for rows in blocks], axis=0
        )
        axes = np.argsort(-energy, kind="stable")[:MAX_AXES]
        basis = np.zeros((width, MAX_AXES))
        basis[axes, np.arange(MAX_AXES)] = 1
        return basis

    def __call__(self, inputs: Rows, targets: Array | None) -> Gradients:
        proba, slopes = self._respond(inputs)
        if not self._is_exact:
            proba = self.model.proba(inputs)
        if targets is None:
            targets = self.model.predict(inputs)
        found = slopes(targets, self.basis)
        if self._has_trees:
            noise = NOISE / _STEEPEST * self.table.spread
            noise = noise if self.basis is None else row_norms(self.basis.T * noise)
            changes = row_norms(found * noise.astype(found.dtype), squared=True)
            found /= np.sqrt(1 + changes)[:, None]
        return Gradients(self.table.encode(inputs), found, proba, targets)
