"""The gradients of an embedding, whose one-hot inputs are kept as indices."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..layers.blocks import Outer, times


@dataclass(frozen=True)
class Lookup(Outer):
    """Its inputs are (rows * positions, 1) indices into `n_entries` rows of weights."""

    n_entries: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_entries, self.deltas.shape[2]

    @property
    def _indices(self) -> Tensor:
        return self.inputs[:, 0]

    def flatten(self) -> Tensor:
        rows = torch.arange(len(self), device=self.inputs.device)
        entries = (
            rows.repeat_interleave(self.positions) * self.n_entries + self._indices
        )
        table = self.deltas.new_zeros(len(self) * self.n_entries, self.shape[1])
        return table.index_add_(0, entries, self.flat_deltas).view(len(self), -1)

    def transformed(self, left: Tensor | None, right: Tensor | None) -> Outer:
        deltas = times(self.deltas, right)
        if left is not None and left.ndim == 2:
            return Outer(left[self._indices], deltas)
        if left is not None:
            deltas = deltas * left[self.inputs_by_row]
        return replace(self, deltas=deltas)

    def input_moments(self, kept: Tensor, weights: Tensor) -> Tensor:
        counts = weights.new_zeros(self.n_entries)
        return counts.index_add_(0, self._indices[kept], weights)

    def project(self, vectors: Tensor) -> Tensor:
        dots = [
            (vectors[i].reshape(self.shape)[self._indices] * self.flat_deltas)
            .view(len(self), -1)
            .sum(dim=1)
            for i in range(len(vectors))
        ]
        return torch.stack(dots)

    def combine(self, weights: Tensor) -> Tensor:
        deltas = self.deltas * weights[:, :, None, None]
        tables = deltas.new_zeros(len(weights), *self.shape)
        return tables.index_add_(1, self._indices, deltas.flatten(1, 2)).flatten(1)

    def input_products(self, other: Self) -> Tensor:
        return self.inputs == other.inputs.T

    def paired_input_products(self, other: Self) -> Tensor:
        return self.inputs_by_row == other.inputs_by_row.swapaxes(1, 2)
