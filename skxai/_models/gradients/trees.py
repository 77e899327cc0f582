"""The gradient of a forest or a booster: the sum of those of a row's leaves."""

from functools import partial

import numpy as np
from scipy import sparse
from scipy.special import softmax

from ..._utils.blocks import runs
from ..._utils.rows import dense, take
from ..._utils.typing import Array, Rows
from ..base import Model
from ..links import normalised, per_class, softmax_pullback
from .base import Response
from .branches import Branches, leaf_gradients, one_hot
from .table import TableEmbedding

#: A gradient keeps at most this many axes.
MAX_AXES = 128
#: Added to a probability that can be 0, where its logarithm's slope would be infinite.
PROBA_FLOOR = 0.05
# Under the noise a booster's logits vary about as much as they are large, which
# flattens its softmax. The temperature is this times the top class's typical lead.
_TEMPERATURE = 1.4
# The logarithm magnifies the falls in a forest's probability. So under the noise, the
# mean of log p is about this much steeper than the log of the mean.
_FOREST_GAIN = 2
_OFFSET_ROWS, _CELLS_PER_PRODUCT = 128, 2**18


class TreeGradients:
    """Differentiates `model`. The other arguments are those of `leaf_gradients`."""

    def __init__(
        self,
        model: Model,
        branches: Branches,
        table: TableEmbedding,
        sample: Rows,
        factors: Array | float,
    ) -> None:
        self._model, self._branches = model, branches
        self._first_leaves = branches.first_leaves
        outputs = np.array(branches.outputs)
        #: The trees that add to each run of outputs.
        self._groups = [np.flatnonzero(outputs == k) for k in np.unique(outputs)]

        leaves = branches.leaves(sample)
        self._slopes = leaf_gradients(branches, leaves, table, sample, factors)
        self._offsets: Array | float = 0.0
        self._temperature = 1.0
        if (scale := branches.logit_scale) is not None:
            logits = scale * per_class(self._sums(leaves[:, :_OFFSET_ROWS]))
            proba = model.proba(take(sample, slice(_OFFSET_ROWS))).astype(np.float64)
            row = proba.min(axis=1).argmax()  # which shows the offsets best
            self._offsets = np.log(np.maximum(proba[row], 1e-300)) - logits[row]
            leads = np.diff(np.sort(logits + self._offsets)[:, -2:])
            self._temperature = max(_TEMPERATURE * np.sqrt(np.mean(leads**2)), 1)

    def _sums(self, leaves: Array) -> Array:
        values = self._branches.values
        sums = np.zeros((len(self._groups), leaves.shape[1], values[0].shape[1]))
        for total, trees in zip(sums, self._groups, strict=True):
            for tree in trees:
                total += values[tree].take(leaves[tree], axis=0)
        return np.hstack(list(sums))

    def respond(self, inputs: Rows, method: str) -> Response:
        leaves, scale = self._branches.leaves(inputs), self._branches.logit_scale
        pullback = partial(self._pullback, leaves)
        if method == "decision_function":
            values = self._model.respond(inputs, method)
            return Response(values, values / self._temperature, pullback)
        if scale is None:
            blurred = normalised(self._sums(leaves)).clip(0) + PROBA_FLOOR
            return Response(
                self._model.respond(inputs, method),
                blurred,
                lambda weights, basis: pullback(_FOREST_GAIN * weights, basis),
            )
        logits = scale * per_class(self._sums(leaves)) + self._offsets
        blurred = softmax(logits / self._temperature, axis=1)
        return Response(
            softmax(logits, axis=1),
            blurred,
            lambda weights, basis: pullback(
                scale * softmax_pullback(blurred, weights), basis
            ),
        )

    def _pullback(self, leaves: Array, weights: Array, basis: Array | None) -> Array:
        n, n_columns = leaves.shape[1], len(self._slopes)
        if len(self._groups) * n_columns == 1 and weights.shape[1] == 2:
            # One sum serves two classes: a probability and its complement, or a logit.
            is_logit = self._branches.logit_scale is not None
            weights = weights[:, 1:] if is_logit else np.diff(weights)
        weights = weights.astype(np.float32).reshape(n, -1, n_columns)
        width = self._slopes[0].shape[1] if basis is None else basis.shape[1]
        result = np.zeros((n, width), self._slopes[0].dtype)
        for column in np.flatnonzero(weights.any(axis=(0, 1))):
            slopes = self._slopes[column]
            if basis is not None:
                slopes = slopes @ sparse.csr_array(basis, dtype=np.float32)
            rows = np.flatnonzero(weights[..., column].any(axis=1))
            if len(rows) * len(leaves) > slopes.shape[0] and width <= MAX_AXES:
                slopes = slopes.toarray()
            for trees, own in zip(self._groups, weights[..., column].T, strict=True):
                firsts = self._first_leaves[trees]
                for run in runs(len(rows), _CELLS_PER_PRODUCT // len(trees)):
                    at = run if len(rows) == n else rows[run]
                    members = one_hot(leaves[:, at][trees].T + firsts, slopes.shape[0])
                    result[at] += own[at, None] * dense(members @ slopes)
        return result
