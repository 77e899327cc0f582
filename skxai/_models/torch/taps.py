"""Recording the inputs and outputs of a torch module's layers as it runs.

The taps sit on torch's functions, not on modules. So they also see the projections
inside attention, and weights that a module passes to ``F.linear`` itself, and being
local to a thread they leave the module untouched.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_NORMS = (F.batch_norm, F.layer_norm, F.group_norm, F.instance_norm, F.rms_norm)
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    **dict.fromkeys(
        _CONVOLUTIONS,
        ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    ),
    **{
        f: tuple(inspect.signature(f).parameters)
        for f in (*_NORMS, F.embedding, F.multi_head_attention_forward)
    },
}


@dataclass
class Tap:
    """One run of one layer."""

    name: str
    function: Any
    arguments: dict[str, Any]
    shape: torch.Size
    #: Where autograd will find the gradient by the output, even after in-place layers.
    edge: GradientEdge
    #: The parameters behind the weight and bias, which may be slices of them.
    parameters: list[Tensor]

    @property
    def is_lookup(self) -> bool:
        """Whether the layer is an embedding."""
        return self.function is F.embedding

    def factors(self, delta: Tensor, axis: int, n: int) -> tuple[Tensor, Tensor]:
        """Return the (rows, positions, width) inputs and deltas of an `Outer`.

        `delta` is the gradient by the output, whose `axis` runs over `n` rows. An
        embedding's inputs are its indices, with -1 for padding.
        """
        given = self.arguments
        x, weight = given["input"], given["weight"]
        has_bias = given.get("bias") is not None

        def by_row(tensor: Tensor, width: int) -> Tensor:
            return tensor.movedim(axis, 0).reshape(n, -1, width)

        if self.is_lookup:
            if given.get("padding_idx") is not None:
                x = x.masked_fill(x == given["padding_idx"] % len(weight), -1)
            return by_row(x, 1), by_row(delta, weight.shape[1])
        if self.function not in (F.linear, F.layer_norm, F.rms_norm):
            delta = delta.movedim(1, -1)
        if self.function in _NORMS:
            plain = given | dict.fromkeys(given.keys() & {"weight", "bias"})
            x = self.function(**plain)
            if self.function not in (F.layer_norm, F.rms_norm):
                x = x.movedim(1, -1)
            x, delta = by_row(x, weight.numel()), by_row(delta, weight.numel())
            return _as_vector([(x * delta).sum(1), delta.sum(1)][: 1 + has_bias])

        delta = by_row(delta, len(weight))
        if self.function is F.linear:
            return _with_ones(x.movedim(axis, 0), 1, n, has_bias), delta
        patches, groups = _patches(x, weight, given), given.get("groups", 1)
        if groups == 1:
            return _with_ones(patches, weight.ndim - 1, n, has_bias), delta
        patches = patches.reshape(*delta.shape[:2], -1, groups, weight.shape[1])
        grouped = torch.einsum(
            "ntkgi,ntgo->ngoik", patches, delta.unflatten(2, (groups, -1))
        )
        return _as_vector([grouped.flatten(1), delta.sum(1)][: 1 + has_bias])


def _as_vector(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Write gradients that have no useful factors as outer products with 1."""
    vector = torch.cat(parts, dim=1)[:, None]
    return vector.new_ones(len(vector), 1, 1), vector


def _with_ones(x: Tensor, n_axes: int, n: int, has_bias: bool) -> Tensor:
    """Flatten the last axes into inputs, with a 1 for any bias, in a single copy."""
    width = x.shape[-n_axes:].numel()
    if not has_bias:
        return x.reshape(n, -1, width)
    inputs = x.new_empty(*x.shape[:-n_axes], width + 1)
    inputs[..., :width].unflatten(-1, x.shape[-n_axes:]).copy_(x)
    inputs[..., width] = 1
    return inputs.reshape(n, -1, width + 1)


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


class Tapping(TorchFunctionMode):
    """While active, records each use of a weight for which `wants` holds."""

    def __init__(self, names: Mapping[int, str], wants: Callable[[str], bool]) -> None:
        super().__init__()
        self._names, self._wants = names, wants
        self._first_use: dict[str, Any] = {}
        self.taps: list[Tap] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _ARGUMENTS:
            return func(*args, **kwargs or {})
        arguments = dict(zip(_ARGUMENTS[func], args, strict=False)) | (kwargs or {})
        if func is F.multi_head_attention_forward:
            return self._attend(arguments)
        return self._record(
            func, arguments, [arguments.get("weight"), arguments.get("bias")]
        )

    def _record(
        self,
        func: Any,
        arguments: dict[str, Any],
        parameters: list[Any],
        suffix: str = "",
    ) -> Tensor:
        output = func(**arguments)
        name = self._names.get(id(parameters[0]))
        if name is None:
            return output
        # An embedding that also serves as the output layer counts as two layers.
        if self._first_use.setdefault(name, func) is not func:
            suffix = ".tied"
        name += suffix
        if self._wants(name) and torch.is_grad_enabled():
            if output._is_view() or not output.requires_grad:
                output = output.requires_grad_().clone()
            known = [p for p in parameters if id(p) in self._names]
            self.taps.append(
                Tap(
                    name,
                    func,
                    arguments,
                    output.shape,
                    get_gradient_edge(output),
                    known,
                )
            )
        return output

    def _attend(self, given: dict[str, Any]) -> Any:
        """Do attention's four projections here, and leave torch identity matrices."""
        packed, packed_bias = given["in_proj_weight"], given["in_proj_bias"]
        identity = torch.eye(given["embed_dim_to_check"]).to(given["out_proj_weight"])
        rest: dict[str, Any] = given | {
            "in_proj_weight": None,
            "in_proj_bias": None,
            "use_separate_proj_weight": True,
        }
        for i, role in enumerate(("query", "key", "value")):
            own = given.get(key := f"{role[0]}_proj_weight")
            projection = {
                "input": given[role],
                "weight": packed.chunk(3)[i] if own is None else own,
                "bias": None if packed_bias is None else packed_bias.chunk(3)[i],
            }
            parameters = [packed if own is None else own, packed_bias]
            rest |= {
                role: self._record(F.linear, projection, parameters, f".{role}"),
                key: identity,
            }
        rest |= {"out_proj_weight": identity, "out_proj_bias": None}
        mixed, attention = F.multi_head_attention_forward(**rest)
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        return self._record(
            F.linear, {"input": mixed, "weight": weight, "bias": bias}, [weight, bias]
        ), attention
