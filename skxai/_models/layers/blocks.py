"""The gradients of one layer for a batch of rows, kept as their factors.

The arithmetic is the same for NumPy and for torch, and stays on the factors' device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import matmul
from typing import Any, Self, TypeAlias

import numpy as np
from scipy import sparse

from ..._kernels import inner
from ..._utils.arrays import beside, concat, eye, namespace, row_dots, zeros
from ..._utils.blocks import runs
from ..._utils.typing import Array, DeviceArray

# Per-row gradients are built in pieces of this many numbers, and dropped after use.
_FLAT_CELLS = 2**23
# A matrix of second moments that is wider than this keeps only its diagonal.
_MAX_MOMENTS = 5000


def prefers_factors(n_inputs: int, n_outputs: int, positions: int) -> bool:
    """Tell whether dot products cost less between positions than between gradients."""
    return (
        positions == 1
        or positions**2 * (n_inputs + n_outputs) <= 2 * n_inputs * n_outputs
    )


def times(values: DeviceArray, matrix: DeviceArray | None) -> DeviceArray:
    """Multiply by a matrix, which may be given by its diagonal, or be None for I."""
    if matrix is None:
        return values
    if matrix.ndim == 2:
        return values @ matrix
    if sparse.issparse(values):
        return values.multiply(matrix).tocsr()
    return values * matrix


def second_moments(
    values: DeviceArray, weights: DeviceArray, limit: int
) -> DeviceArray:
    """Sum the rows' weighted outer products, or their squares if wider than `limit`."""
    values = times(values.T, weights**0.5)
    return (
        row_dots(values, values)
        if values.shape[0] > limit
        else inner(values, values, matmul)
    )


@dataclass(frozen=True)
class Outer:
    """Row i's gradient is the sum over its positions t of inputs[i, t] ⊗ deltas[i, t].

    A dense layer has one position, a convolution one for each output pixel, and a
    transformer's layer one for each token. A bias is a last input that is always 1.
    A gradient with no useful factors is the delta of a single input that is 1.
    """

    #: (rows * positions, n_inputs). A SciPy matrix has one position.
    inputs: DeviceArray
    #: (rows, positions, n_outputs) gradients by the layer's output.
    deltas: DeviceArray

    @classmethod
    def of_vectors(cls, gradients: DeviceArray) -> "Outer":
        """Hold (rows, parameters) gradients as they are."""
        return Outer(zeros(gradients, len(gradients), 1) + 1, gradients[:, None])

    @classmethod
    def of_matrices(cls, gradients: DeviceArray) -> "Outer":
        """Hold (rows, inputs, outputs) gradients, with a position for each line."""
        n, a, d = gradients.shape
        size = min(a, d)
        identity = concat([eye(gradients, size)[None]] * n)
        if a <= d:
            return Outer(identity.reshape(-1, a), gradients)
        return Outer(gradients.swapaxes(1, 2).reshape(-1, a), identity)

    def __len__(self) -> int:
        return len(self.deltas)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of inputs and outputs."""
        return self.inputs.shape[1], self.deltas.shape[2]

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.shape[0] * self.shape[1]

    @property
    def positions(self) -> int:
        """The number of outer products in each row's gradient."""
        return self.deltas.shape[1]

    @property
    def is_compact(self) -> bool:
        """Whether the factors are the best form to keep the gradients in."""
        return prefers_factors(*self.shape, self.positions)

    @property
    def inputs_by_row(self) -> DeviceArray:
        """The inputs as a dense (rows, positions, width) array."""
        inputs = self.inputs.toarray() if sparse.issparse(self.inputs) else self.inputs
        return inputs.reshape(len(self), self.positions, -1)

    @property
    def flat_deltas(self) -> DeviceArray:
        """The deltas as a (rows * positions, width) array."""
        return self.deltas.reshape(-1, self.shape[1])

    @property
    def active(self) -> DeviceArray:
        """A (rows, positions) mask of those that have a gradient, and of the first."""
        mask = namespace(self.deltas).any(self.deltas != 0, axis=2)
        mask[:, 0] = True
        return mask

    def unpadded(self) -> Self:
        """Move the positions that have a gradient to the front, and drop the rest."""
        xp = namespace(self.deltas)
        if self.positions == 1:
            return replace(self, inputs=self.inputs_by_row[:, 0])
        is_idle = xp.astype(xp.all(self.deltas == 0, axis=2), xp.int64)
        longest = max(self.positions - int(is_idle.sum(axis=1).min()), 1)
        kept = xp.argsort(is_idle, axis=1, stable=True)[:, :longest]
        rows = beside(kept, np.arange(len(self))[:, None])
        inputs = self.inputs_by_row[rows, kept].reshape(-1, self.inputs.shape[1])
        return replace(self, inputs=inputs, deltas=self.deltas[rows, kept])

    def take(self, rows: slice | Array) -> Self:
        """Select rows."""
        if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1):
            return self
        if self.positions == 1:
            inputs = self.inputs[rows]
        else:
            inputs = self.inputs_by_row[rows].reshape(-1, self.inputs.shape[1])
        return replace(self, inputs=inputs, deltas=self.deltas[rows])

    def padded(self, positions: int) -> Self:
        """Add positions that contribute nothing."""
        if not (extra := positions - self.positions):
            return self
        inputs, deltas = (
            concat([x, zeros(x, len(self), extra, x.shape[2])], axis=1)
            for x in (self.inputs_by_row, self.deltas)
        )
        return replace(self, inputs=inputs.reshape(-1, inputs.shape[2]), deltas=deltas)

    def plus(self, other: Self) -> Self:
        """Add another gradient to each row's, as more positions."""
        inputs = concat([self.inputs_by_row, other.inputs_by_row], axis=1)
        deltas = concat([self.deltas, other.deltas], axis=1)
        return replace(self, inputs=inputs.reshape(-1, inputs.shape[2]), deltas=deltas)

    def zeroed(self) -> Self:
        """Return gradients of the same form that are all zero."""
        return replace(self, inputs=self.inputs * 0, deltas=self.deltas * 0)

    def astype(self, dtype: Any) -> Self:
        """Return the gradients in another precision."""
        if self.deltas.dtype == dtype:
            return self
        # The inputs of an embedding are indices. SciPy promotes its own matrices.
        xp, inputs = namespace(self.deltas), self.inputs
        if inputs.dtype == self.deltas.dtype and not sparse.issparse(inputs):
            inputs = xp.astype(inputs, dtype)
        return replace(self, inputs=inputs, deltas=xp.astype(self.deltas, dtype))

    def flatten(self) -> DeviceArray:
        """Return (rows, parameters) gradients, each an (inputs, outputs) matrix."""
        inputs = self.inputs_by_row.swapaxes(1, 2)
        outer = inputs * self.deltas if self.positions == 1 else inputs @ self.deltas
        return outer.reshape(len(self), -1)

    def pieces(self) -> list[slice]:
        """Split the rows so that the flat gradients of each piece are small."""
        return runs(len(self), _FLAT_CELLS // self.size)

    def transformed(
        self, left: DeviceArray | None, right: DeviceArray | None
    ) -> "Outer":
        """Return the gradients with their inputs `times` left, and deltas right."""
        n, (a, d) = len(self), self.shape
        if left is not None and self.positions > 2 * d:
            # Summing over the positions first leaves only one for each output.
            inputs = times(self.deltas, right).swapaxes(1, 2) @ self.inputs_by_row
            identity = eye(inputs, inputs.shape[1])
            return Outer(
                times(inputs.reshape(-1, a), left),
                namespace(inputs).broadcast_to(identity, (n, *identity.shape)),
            )
        return Outer(times(self.inputs, left), times(self.deltas, right))

    def input_moments(self, kept: DeviceArray, weights: DeviceArray) -> DeviceArray:
        """Return the `second_moments` of the inputs at the `kept` flat positions."""
        return second_moments(self.inputs[kept], weights, _MAX_MOMENTS)

    def delta_moments(self, kept: DeviceArray, weights: DeviceArray) -> DeviceArray:
        """Return those of the deltas, of which an unfactored layer has one a row."""
        limit = _MAX_MOMENTS if self.shape[0] > 1 else _MAX_MOMENTS // 2
        return second_moments(self.flat_deltas[kept], weights, limit)

    def project(self, vectors: DeviceArray) -> DeviceArray:
        """Return (vectors, rows) dot products with (vectors, parameters) `vectors`."""
        # For a few vectors, writing out each row's gradient is the greater cost.
        is_few = len(vectors) < (32 if self.positions == 1 else 2)
        if is_few or sparse.issparse(self.inputs):
            dots = [
                row_dots(self.inputs @ vectors[i].reshape(self.shape), self.flat_deltas)
                for i in range(len(vectors))
            ]
            stacked = namespace(vectors).stack(dots)
            return stacked.reshape(len(vectors), len(self), -1).sum(axis=2)
        parts = [vectors @ self.take(rows).flatten().T for rows in self.pieces()]
        return concat(parts, axis=1)

    def combine(self, weights: DeviceArray) -> DeviceArray:
        """Return (sums, parameters) sums of the gradients, by (sums, rows) weights."""
        sums = [
            self.inputs.T
            @ (self.deltas * weights[i, :, None, None]).reshape(-1, self.shape[1])
            for i in range(len(weights))
        ]
        return namespace(weights).stack(sums).reshape(len(weights), -1)

    def input_products(self, other: Self) -> DeviceArray:
        """Return the dot products between all positions' inputs."""
        return inner(self.inputs, other.inputs, matmul)

    def products(self, other: Self) -> DeviceArray:
        """Return the dot product of each of these gradients with each of `other`."""
        own, others = self.positions, other.positions
        if not prefers_factors(*self.shape, round((own * others) ** 0.5)):
            parts = [other.project(self.take(r).flatten()) for r in self.pieces()]
            return concat(parts)
        n, m = len(self), len(other)
        if len(pieces := runs(m, _FLAT_CELLS // (n * own * others))) > 1:
            return concat([self.products(other.take(r)) for r in pieces], axis=1)
        products = self.flat_deltas @ other.flat_deltas.T
        products *= self.input_products(other)
        if own == others == 1:
            return products
        return products.reshape(n, own, m, others).sum(axis=(1, 3))

    def paired_input_products(self, other: Self) -> DeviceArray:
        """Return the (rows, positions, positions) dot products within each row."""
        if sparse.issparse(self.inputs):
            return row_dots(self.inputs, other.inputs)[:, None, None]
        return self.inputs_by_row @ other.inputs_by_row.swapaxes(1, 2)

    def paired_products(self, other: Self) -> DeviceArray:
        """Return the dot product of each gradient with the same row's in `other`."""
        if self.is_compact:
            deltas = self.deltas @ other.deltas.swapaxes(1, 2)
            return (self.paired_input_products(other) * deltas).sum(axis=(1, 2))
        parts = [
            row_dots(self.take(rows).flatten(), other.take(rows).flatten())
            for rows in self.pieces()
        ]
        return concat(parts)


def joined(blocks: Sequence[Outer]) -> Outer:
    """Concatenate one layer's batches of rows."""
    positions = max(block.positions for block in blocks)
    blocks = [block.padded(positions) for block in blocks]
    return replace(
        blocks[0],
        inputs=concat([block.inputs for block in blocks]),
        deltas=concat([block.deltas for block in blocks]),
    )


@dataclass(frozen=True)
class Flat:
    """One layer's (rows, parameters) gradients, where factors would not pay."""

    values: DeviceArray

    def take(self, rows: slice | Array) -> "Flat":
        """Select rows."""
        return Flat(self.values[rows])

    def flatten(self) -> DeviceArray:
        """Return the values."""
        return self.values

    def products(self, other: Outer) -> DeviceArray:
        """Return the dot product of each of these gradients with each of `other`."""
        return other.astype(self.values.dtype).project(self.values)


#: One layer's part of some queries' gradients, times an inverse curvature.
Probe: TypeAlias = Outer | Flat
