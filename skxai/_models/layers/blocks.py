"""The gradients of one layer for a batch of rows, kept as their factors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from ..._kernels import inner, paired_inner
from ..._utils.blocks import runs
from ..._utils.rows import dense
from ..._utils.typing import Array, Matmul, Matrix

# Per-row gradients are built in pieces of this many numbers, and dropped after use.
_FLAT_CELLS = 2**23


def prefers_factors(n_inputs: int, n_outputs: int, positions: int) -> bool:
    """Tell whether dot products cost less between positions than between gradients."""
    return (
        positions == 1
        or positions**2 * (n_inputs + n_outputs) <= 2 * n_inputs * n_outputs
    )


@dataclass(frozen=True)
class Outer:
    """Row i's gradient is the sum over its positions t of inputs[i, t] ⊗ deltas[i, t].

    A dense layer has one position, a convolution one for each output pixel, and a
    transformer's layer one for each token. A bias is a last input that is always 1.
    """

    #: (rows * positions, n_inputs), dense or sparse.
    inputs: Matrix
    #: (rows, positions, n_outputs) gradients by the layer's output.
    deltas: Array
    matmul: Matmul = np.matmul

    def __len__(self) -> int:
        return len(self.deltas)

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.inputs.shape[1] * self.deltas.shape[2]

    @property
    def is_rank_one(self) -> bool:
        """Whether each row's gradient is a single outer product."""
        return self.deltas.shape[1] == 1

    @property
    def is_compact(self) -> bool:
        """Whether the factors are the best form to keep the gradients in."""
        return prefers_factors(self.inputs.shape[1], *self.deltas.shape[:0:-1])

    def take(self, rows: slice) -> Self:
        """Select a run of rows."""
        start, stop, _ = rows.indices(len(self))
        if stop - start == len(self):
            return self
        positions = self.deltas.shape[1]
        inputs = self.inputs[start * positions : stop * positions]
        return replace(self, inputs=inputs, deltas=self.deltas[rows])

    def flatten(self) -> Matrix:
        """Return (rows, parameters) gradients, each an (inputs, outputs) matrix."""
        inputs = (
            dense(self.inputs)
            .reshape(len(self), self.deltas.shape[1], -1)
            .swapaxes(1, 2)
        )
        outer = (
            inputs * self.deltas
            if self.is_rank_one
            else self.matmul(inputs, self.deltas)
        )
        return outer.reshape(len(self), -1)

    def pieces(self) -> list[slice]:
        """Split the rows so that the flat gradients of each piece are small."""
        return runs(len(self), _FLAT_CELLS // self.size)

    def project(self, vectors: Matrix) -> Array:
        """Return (vectors, rows) dot products with (vectors, parameters) `vectors`."""
        if self.is_rank_one and (vectors.shape[0] < 32 or sparse.issparse(self.inputs)):
            matrices = dense(vectors).reshape(
                vectors.shape[0], self.inputs.shape[1], -1
            )
            return np.array(
                [
                    paired_inner(
                        inner(self.inputs, matrix.T, self.matmul), self.deltas[:, 0]
                    )
                    for matrix in matrices
                ]
            )
        return np.hstack(
            [
                inner(vectors, self.take(rows).flatten(), self.matmul)
                for rows in self.pieces()
            ]
        )

    def combine(self, weights: Array) -> Array:
        """Return (sums, parameters) sums of the gradients, by (sums, rows) weights."""
        sums = [
            inner(
                self.inputs.T,
                (self.deltas * row[:, None, None]).reshape(-1, self.deltas.shape[2]).T,
                self.matmul,
            )
            for row in weights
        ]
        return np.reshape(sums, (len(weights), -1))

    def products(self, other: "Outer") -> Array:
        """Return the dot product of each of these gradients with each of `other`."""
        if not other.is_compact:
            return other.project(self.flatten())
        (n, own, width), (m, others, _) = self.deltas.shape, other.deltas.shape
        if len(pieces := runs(m, _FLAT_CELLS // (n * own * others))) > 1:
            return np.hstack([self.products(other.take(rows)) for rows in pieces])
        products = inner(
            self.deltas.reshape(-1, width), other.deltas.reshape(-1, width), self.matmul
        )
        products *= inner(self.inputs, other.inputs, self.matmul)
        return (
            products
            if own == others == 1
            else products.reshape(n, own, m, others).sum(axis=(1, 3))
        )

    def paired_products(self, other: "Outer") -> Array:
        """Return the dot product of each gradient with the same row's in `other`."""
        if self.is_rank_one:
            return paired_inner(self.deltas[:, 0], other.deltas[:, 0]) * paired_inner(
                self.inputs, other.inputs
            )
        if self.is_compact:
            a, b = (x.inputs.reshape(*x.deltas.shape[:2], -1) for x in (self, other))
            return (
                (a @ b.swapaxes(1, 2)) * (self.deltas @ other.deltas.swapaxes(1, 2))
            ).sum(axis=(1, 2))
        return np.concatenate(
            [
                paired_inner(self.take(rows).flatten(), other.take(rows).flatten())
                for rows in self.pieces()
            ]
        )


@dataclass(frozen=True)
class Lookup(Outer):
    """An embedding, whose sparse inputs have at most one entry at each position."""

    @property
    def is_compact(self) -> bool:
        return self.is_rank_one

    def flatten(self) -> Matrix:
        entries, (n, positions, width) = self.inputs.tocoo(), self.deltas.shape
        values = entries.data[:, None] * self.deltas.reshape(-1, width)[entries.row]
        columns = entries.col[:, None].astype(np.int64) * width + np.arange(width)
        rows = np.repeat(entries.row // positions, width)
        return sparse.csr_array(
            (values.ravel(), (rows, columns.ravel())), (n, self.size)
        )

    def pieces(self) -> list[slice]:
        return [slice(0, len(self))]
