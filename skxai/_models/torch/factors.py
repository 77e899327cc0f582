"""One run of a layer, and the factors of its rows' gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn import functional as F

from ..layers.blocks import Outer
from .lookup import Lookup

CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
NORMS = (F.batch_norm, F.layer_norm, F.group_norm, F.instance_norm, F.rms_norm)
_CHANNELS_LAST = (F.linear, F.layer_norm, F.rms_norm)


class Use(NamedTuple):
    """A way of using some parameters. The runs that share one make a layer."""

    #: The name of torch's function, with ".T" if it took the weight transposed.
    function: str
    #: The names of the parameters, or "" for one that is absent or not wanted.
    weight: str
    bias: str
    #: Which projection of an attention layer, whose parameters may hold all three.
    role: str = ""

    @property
    def parameters(self) -> list[str]:
        """The names of those that are wanted."""
        return list(filter(None, (self.weight, self.bias)))


@dataclass
class Tap:
    """One run of one layer. Without a function, its weight was simply broadcast."""

    use: Use
    function: Any
    arguments: dict[str, Any]
    shape: torch.Size
    #: Where autograd will find the gradient by the output, even after in-place layers.
    edge: GradientEdge

    def block(self, delta: Tensor, axis: int, n: int) -> Outer:
        """Return the gradients of `n` rows, which lie along `axis` of the output.

        `delta` is the gradient by that output.
        """
        given, has_bias = self.arguments, bool(self.use.bias)
        weight = given["weight"]

        def by_row(tensor: Tensor, width: int) -> Tensor:
            return tensor.movedim(axis, 0).reshape(n, -1, width)

        if self.function is None:
            sizes = enumerate([1] * (delta.ndim - weight.ndim) + list(weight.shape))
            if shared := [i for i, size in sizes if size == 1 and i != axis]:
                delta = delta.sum(shared, keepdim=True)
            return Outer.of_vectors(by_row(delta, weight.numel()).sum(1))
        x = given["input"] if torch.is_grad_enabled() else given["input"].detach()
        if self.function is F.embedding:
            if given.get("padding_idx") is not None:
                delta = delta * (x != given["padding_idx"] % len(weight))[..., None]
            indices = by_row(x[..., None].long(), 1).reshape(-1, 1)
            return Lookup(indices, by_row(delta, weight.shape[1]), len(weight))
        if self.function not in _CHANNELS_LAST:
            delta = delta.movedim(1, -1)
        if not self.use.weight:
            return Outer.of_vectors(by_row(delta, given["bias"].numel()).sum(1))
        if self.function in NORMS:
            x = self.function(
                **given | dict.fromkeys(given.keys() & {"weight", "bias"})
            )
            if self.function not in _CHANNELS_LAST:
                x = x.movedim(1, -1)
            x, delta = by_row(x, weight.numel()), by_row(delta, weight.numel())
            return _vectors([(x * delta).sum(1), delta.sum(1)][: 1 + has_bias])

        delta = by_row(delta, len(weight))
        if self.function is F.linear:
            return Outer(_with_ones(x.movedim(axis, 0), 1, has_bias), delta)
        patches, groups = _patches(x, weight, given), given.get("groups", 1)
        if groups == 1:
            return Outer(_with_ones(patches, weight.ndim - 1, has_bias), delta)
        patches = patches.reshape(*delta.shape[:2], -1, groups, weight.shape[1])
        grouped = torch.einsum(
            "ntkgi,ntgo->ngoik", patches, delta.unflatten(2, (groups, -1))
        )
        return _vectors([grouped.flatten(1), delta.sum(1)][: 1 + has_bias])


def _vectors(parts: list[Tensor]) -> Outer:
    return Outer.of_vectors(torch.cat(parts, dim=1))


def _with_ones(x: Tensor, n_axes: int, has_bias: bool) -> Tensor:
    """Flatten the last axes into inputs, with a 1 for any bias, in a single copy."""
    width = x.shape[-n_axes:].numel()
    if not has_bias:
        return x.reshape(-1, width)
    inputs = x.new_empty(*x.shape[:-n_axes], width + 1)
    inputs[..., :width].unflatten(-1, x.shape[-n_axes:]).copy_(x)
    inputs[..., width] = 1
    return inputs.reshape(-1, width + 1)


def _patches(x: Tensor, weight: Tensor, given: Mapping[str, Any]) -> Tensor:
    """Return a (rows, *positions, *window, channels) view of a convolution's input."""
    window = weight.shape[2:]

    def per_axis(value: Any) -> list[int]:
        return torch.as_tensor(value).expand(len(window)).tolist()

    strides, dilations = (
        per_axis(given.get("stride", 1)),
        per_axis(given.get("dilation", 1)),
    )
    spans = [d * (k - 1) + 1 for d, k in zip(dilations, window, strict=True)]
    padding = given.get("padding", 0)
    if padding == "same":
        pads = [((span - 1) // 2, span // 2) for span in spans]
    else:
        pads = [(p, p) for p in per_axis(0 if padding == "valid" else padding)]
    # With the channels last, each patch is copied in long contiguous runs.
    x = F.pad(
        x.movedim(1, -1), (0, 0, *(p for pair in reversed(pads) for p in pair))
    ).contiguous()
    for axis, (span, stride, dilation) in enumerate(
        zip(spans, strides, dilations, strict=True), start=1
    ):
        x = x.unfold(axis, span, stride)[..., ::dilation]
    return x.movedim(len(window) + 1, -1)
