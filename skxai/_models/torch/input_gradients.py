"""Gradients of a skorch net by autograd."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from ..._utils.rows import stack, take
from ..._utils.typing import Array, Matrix, Rows
from ..base import check_layer
from ..gradients import Gradients
from .tensors import Batch, first_tensor, map_fields, to_numpy

if TYPE_CHECKING:
    from .net import NetModel

_AFFINE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class NetGradients:
    """Cuts the net at a layer, and differentiates the rest of it."""

    def __init__(self, model: "NetModel", inputs: Rows, layer: str) -> None:
        modules = dict(model.module.named_modules())
        check_layer(layer, filter(None, modules), model.name)
        self.model = model
        self.layer = layer
        self.basis: Array | None = None
        first, last, is_shallow = self._trace(take(inputs, slice(2)))
        if layer == "last" and is_shallow:
            self.layer = "input"
        self._module = last if layer == "last" else modules.get(layer)
        if self.layer == "input" and sparse.issparse(inputs):
            self._factor(first, inputs.shape[1])

    def _trace(self, inputs: Rows) -> tuple[nn.Module | None, nn.Module | None, bool]:
        """Find the first and last affine layers to run, and if the last reads X."""
        calls: list[tuple[nn.Module | None, Tensor]] = []
        batch = next(self.model.batches(inputs))
        with torch.no_grad():
            self.model.forward(
                batch,
                lambda: [
                    module.register_forward_pre_hook(
                        lambda module, args: calls.append((module, args[0]))
                    )
                    for module in self.model.module.modules()
                    if isinstance(module, _AFFINE)
                ],
            )
        if not calls:
            return None, None, True
        last, read = calls[-1]
        is_shallow = read.data_ptr() == first_tensor(batch).data_ptr()
        return calls[0][0], last, is_shallow and len(calls) == 1

    def _factor(self, first: nn.Module | None, width: int) -> None:
        """Keep the gradients of sparse rows in the span of the first layer."""
        if isinstance(first, nn.Linear) and first.in_features == width:
            self.basis = np.linalg.qr(to_numpy(first.weight).T)[0]
        else:
            self.basis = np.zeros((width, 0))

    def __call__(self, inputs: Rows, targets: Array | None) -> Gradients:
        blocks, start = [], 0
        for batch in self.model.batches(inputs):
            rows = slice(start, start := start + len(first_tensor(batch)))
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
        blocks = []
        for batch in self.model.batches(inputs):
            with torch.no_grad():
                output, leaves = self._forward(batch)
            blocks.append(self._flat(tuple(leaves), len(output)))
        return stack(blocks)

    def _forward(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the values at the layer, where a graph starts."""
        leaves: list[Tensor] = []
        if self.layer == "input":
            return self.model.forward(
                map_fields(partial(self._cut_input, leaves), batch)
            ), leaves
        return self.model.forward(batch, partial(self._hook, leaves)), leaves

    def _differentiate(self, batch: Batch, targets: Array | None) -> Gradients:
        # Before the last layer there is no need to record a graph.
        with torch.set_grad_enabled(self.layer != "last"):
            output, leaves = self._forward(batch)
            log_proba = self.model.chosen_output(output)
            proba = self.model.check_proba(to_numpy(log_proba.exp()))
            if targets is None:
                targets = self.model.choose(to_numpy(log_proba))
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
        if any(len(tensor) != n for tensor in tensors):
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
            for module in self.model.module.modules()
        ):
            raise ValueError(
                f"{name} holds tokens ({field.dtype}), which have no gradient. Use "
                'layer="last" or the name of a hidden layer.'
            )
        return _cut(leaves, field.to(self.model.dtype))

    def _hook(self, leaves: list[Tensor]) -> list[Any]:
        def cut(value: Any) -> Any:
            leaves.clear()  # of a module that runs twice, the later run counts
            torch.set_grad_enabled(True)
            return _replace_first(value, _cut(leaves, first_tensor(value)))

        assert self._module is not None
        if self.layer == "last":
            return [self._module.register_forward_pre_hook(lambda _, args: cut(args))]
        return [self._module.register_forward_hook(lambda _, __, output: cut(output))]


def _cut(leaves: list[Tensor], tensor: Tensor) -> Tensor:
    """Start a graph at `tensor`. The copy keeps in-place layers off the leaf."""
    leaves.append(tensor.detach().requires_grad_())
    return leaves[-1].clone()


def _replace_first(value: Any, tensor: Tensor) -> Any:
    """Put `tensor` where `first_tensor` looks."""
    if isinstance(value, Tensor):
        return tensor
    if isinstance(value, dict):
        value[next(iter(value))] = tensor
        return value
    return (_replace_first(value[0], tensor), *value[1:])
