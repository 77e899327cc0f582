"""Gradients of a skorch net by autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from ..._utils.rows import stack
from ..._utils.typing import Array, Matrix, Rows
from ..base import check_layer
from ..gradients import Gradients
from .last import Recording
from .loading import LOCK
from .modules import named_modules
from .tensors import Batch, main_tensor, map_fields, swapped, to_numpy

if TYPE_CHECKING:
    from .net import NetModel


class NetGradients:
    """Cuts the net at a layer, and differentiates the rest of it."""

    def __init__(self, model: "NetModel", inputs: Rows, layer: str) -> None:
        self._modules = named_modules(model.estimator)
        check_layer(layer, filter(None, self._modules), model.name)
        self.model, self.layer = model, layer
        self.basis: Array | None = None
        last = model.last_layer if layer == "last" else None
        if layer == "last" and (last is None or last.is_first):
            self.layer = "input"
        if self.layer == "input" and sparse.issparse(inputs):
            # The gradients of sparse rows are kept in the span of the first layer.
            first, width = model.first_weight, inputs.shape[1]
            self.basis = np.zeros((width, 0))
            if first is not None and first.shape[1:] == (width,):
                self.basis = np.linalg.qr(to_numpy(first).T)[0]

    def __call__(self, inputs: Rows, targets: Array | None) -> Gradients:
        blocks, start = [], 0
        for batch in self.model.batches(inputs):
            rows = slice(start, start := start + batch.size)
            block = self._differentiate(
                batch, None if targets is None else targets[rows]
            )
            if self.basis is not None:
                block = self._project(block)
            blocks.append(block)
        return Gradients.join(blocks)

    def _project(self, block: Gradients) -> Gradients:
        slopes = block.slopes @ self.basis
        if np.square(slopes).sum() < 0.999 * np.square(block.slopes).sum():
            raise ValueError(
                'With sparse rows, layer="input" needs a net that starts with a Linear '
                "layer, or its gradients would be dense. Choose a hidden layer."
            )
        return block._replace(features=sparse.csr_array(block.features), slopes=slopes)

    def features(self, inputs: Rows) -> Matrix:
        """Return the values at the layer, for any kind of net."""
        if self.layer == "input" and sparse.issparse(inputs):
            return inputs
        return stack([features for features, _ in self._values(inputs)])

    def evaluate(self, inputs: Rows) -> tuple[Array, Array]:
        """Return the values at the layer, and the log-probabilities or predictions."""
        features, raw = zip(*self._values(inputs), strict=True)
        return stack(features), to_numpy(self.model.chosen_output(torch.cat(raw)))

    def _values(self, inputs: Rows) -> Iterator[tuple[Array, Tensor]]:
        for batch in self.model.batches(inputs):
            with torch.no_grad():
                raw, leaves = self._forward(batch)
            yield self._flat(tuple(leaves), batch.size), raw.detach()

    def _forward(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Return the raw output, and the values at the layer, where a graph starts."""
        leaves: list[Tensor] = []
        run = self.model.runner.run
        if self.layer == "input":
            fields = map_fields(partial(self._cut_input, leaves), batch.fields)
            return run(Batch(fields, batch.size)).raw, leaves
        if self.layer == "last":
            last = self.model.last_layer
            assert last is not None
            recording = Recording(last.key)
            raw = run(batch, lambda: recording).raw
            return raw, [recording.calls[last.place].input]
        return run(batch, partial(self._hooked, leaves)).raw, leaves

    def _differentiate(self, batch: Batch, targets: Array | None) -> Gradients:
        # Before the last layer there is no need to record a graph.
        with torch.set_grad_enabled(self.layer != "last"):
            output, leaves = self._forward(batch)
            log_proba = self.model.chosen_output(output)
            proba = to_numpy(log_proba.exp().to(output.dtype))
            if targets is None:
                targets = self.model.decide(output, to_numpy(log_proba))
            total = log_proba[range(len(proba)), targets.tolist()].sum()
        slopes: Any = [None]
        if leaves and total.requires_grad:
            slopes = torch.autograd.grad(total, leaves, allow_unused=True)
        if all(slope is None for slope in slopes):
            raise ValueError(
                f"No gradient leads from the net's output to layer={self.layer!r}. It "
                "may be unused, detached or under torch.no_grad. Choose a later layer."
            )
        used = [(x, g) for x, g in zip(leaves, slopes, strict=True) if g is not None]
        features, slopes = (self._flat(x, len(proba)) for x in zip(*used, strict=True))
        return Gradients(features, slopes, proba, targets)

    def _flat(self, tensors: tuple[Tensor, ...], n: int) -> Array:
        if n > 1 and any(len(tensor) != n for tensor in tensors):
            raise ValueError(
                f"layer={self.layer!r} has shape {tuple(tensors[0].shape)} for a batch "
                f"of {n} rows. Choose a layer whose first axis is the batch."
            )
        values = to_numpy(
            torch.cat([x.detach().reshape(n, -1) for x in tensors], dim=1)
        )
        if not np.isfinite(values).all():
            raise ValueError(
                f"Rows cannot be compared at layer={self.layer!r}, where they hold "
                "NaN or infinity. Choose a later layer."
            )
        return values

    def _cut_input(self, leaves: list[Tensor], name: str, field: Tensor) -> Tensor:
        if not field.is_floating_point() and any(
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            for module in self._modules.values()
        ):
            raise ValueError(
                f"{name} holds tokens ({field.dtype}), which have no gradient. Use "
                'layer="last" or the name of a hidden layer.'
            )
        return _cut(leaves, field.to(self.model.runner.dtype))

    @contextmanager
    def _hooked(self, leaves: list[Tensor]) -> Iterator[None]:
        def cut(module: nn.Module, args: Any, output: Any) -> Any:
            leaves.clear()  # of a module that runs twice, the later run counts
            main = main_tensor(output)
            return swapped(output, [main], [_cut(leaves, main)])

        with LOCK, self._modules[self.layer].register_forward_hook(cut):
            yield


def _cut(leaves: list[Tensor], tensor: Tensor) -> Tensor:
    """Start a graph at `tensor`. The copy keeps in-place layers off the leaf."""
    leaves.append(tensor.detach().requires_grad_())
    return leaves[-1].clone()
