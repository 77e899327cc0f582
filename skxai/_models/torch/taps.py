"""Recording the inputs and outputs of a torch module's layers as it runs.

The taps sit on torch's functions, not on modules. So they also see the projections
inside attention, and weights that a module multiplies by itself, and being local to a
thread they leave the module untouched.
"""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .factors import CONVOLUTIONS, NORMS, Tap, Use

_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    **dict.fromkeys(
        CONVOLUTIONS,
        ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    ),
    **{
        f: tuple(inspect.signature(f).parameters)
        for f in (*NORMS, F.embedding, F.multi_head_attention_forward)
    },
}
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_ELEMENTWISE = {"add", "add_", "sub", "mul", "mul_", "div", "__iadd__", "__imul__"}


def as_layer(func: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """Name the arguments of a call that is a layer, with products as `F.linear`.

    The function is None for any other call.
    """
    if func in _ARGUMENTS:
        return func, dict(zip(_ARGUMENTS[func], args, strict=False)) | kwargs
    name = getattr(func, "__name__", "")
    if not kwargs and (name in _PRODUCTS or name == "addmm") and args[-1].ndim == 2:
        *bias, x, weight = args
        if not bias or bias[0].shape == weight.shape[1:]:
            given = {"input": x, "weight": weight.T, "bias": bias[0] if bias else None}
            return F.linear, given
    return None, {}


class Tapping(TorchFunctionMode):
    """While active, records the `uses`, or else every known use, of some parameters."""

    def __init__(
        self, parameters: Mapping[str, Tensor], uses: Collection[Use] | None = None
    ) -> None:
        super().__init__()
        self._names = {id(p): name for name, p in parameters.items()}
        self._uses = uses
        self.taps: list[Tap] = []
        # By the id of its output: the output, and the position of an embedding's tap.
        self._lookups: dict[int, tuple[Tensor, int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if name in _ELEMENTWISE and len(args) == 2 and isinstance(args[1], Tensor):
            return func(*(self._broadcast(x, *args) for x in args), **kwargs)
        if name == "expand" and id(args[0]) in self._names:
            return self._record_broadcast(args[0], func(*args, **kwargs))
        layer, given = as_layer(func, args, kwargs)
        if layer is F.multi_head_attention_forward:
            return self._attend(given)
        output = func(*args, **kwargs)
        if layer is None:
            return output
        weight, suffix = given.get("weight", output), ""
        if layer is F.linear and (base := weight._base) is not None:
            layout = weight.shape, weight.stride()
            if layout == (base.shape, base.stride()):
                weight = base
            elif layout == (base.shape[::-1], base.stride()[::-1]):
                weight, suffix = base, ".T"
        use = Use(layer.__name__ + suffix, *self._named(weight, given.get("bias")))
        return self._record(use, layer, given, output)

    def _named(self, weight: Any, bias: Any) -> tuple[str, str]:
        return self._names.get(id(weight), ""), self._names.get(id(bias), "")

    def _record(
        self, use: Use, func: Any, arguments: dict[str, Any], output: Tensor
    ) -> Tensor:
        is_wanted = self._uses is None or use in self._uses
        if not (use.parameters and is_wanted and output.requires_grad):
            return output
        if output._is_view():  # whose edge a later in-place layer would replace
            output = output.clone()
        if func is F.embedding:
            self._lookups[id(output)] = output, len(self.taps)
        edge = get_gradient_edge(output)
        self.taps.append(Tap(use, func, arguments, output.shape, edge))
        return output

    def _record_broadcast(self, weight: Tensor, expanded: Tensor) -> Tensor:
        use = Use("expand", self._names[id(weight)], "")
        return self._record(use, None, {"weight": weight}, expanded)

    def _broadcast(self, x: Any, *operands: Any) -> Any:
        """Give a parameter, or an embedding that all rows share, an axis for them."""
        is_known = id(x) in self._names or id(x) in self._lookups
        if not (is_known and all(isinstance(o, Tensor) for o in operands)):
            return x
        shape = torch.broadcast_shapes(*(operand.shape for operand in operands))
        if id(x) in self._names:
            return self._record_broadcast(x, x.expand(shape))
        position = self._lookups.pop(id(x))[1]
        tap = self.taps[position]
        if shape == x.shape or x.grad_fn is not tap.edge.node:
            return x
        x, indices = x.expand(shape), tap.arguments["input"].expand(shape[:-1])
        self.taps[position] = replace(
            tap,
            arguments=tap.arguments | {"input": indices},
            shape=x.shape,
            edge=get_gradient_edge(x),
        )
        return x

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
            weight = packed.chunk(3)[i] if own is None else own
            bias = None if packed_bias is None else packed_bias.chunk(3)[i]
            names = self._named(packed if own is None else own, packed_bias)
            use = Use("linear", *names, role)
            rest |= {role: self._project(use, given[role], weight, bias), key: identity}
        rest |= {"out_proj_weight": identity, "out_proj_bias": None}
        mixed, attention = F.multi_head_attention_forward(**rest)
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        use = Use("linear", *self._named(weight, bias))
        return self._project(use, mixed, weight, bias), attention

    def _project(self, use: Use, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        given = {"input": x, "weight": weight, "bias": bias}
        return self._record(use, F.linear, given, F.linear(**given))


class Touching(TorchFunctionMode):
    """While active, notes which of some parameters take part in any computation."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(p): name for name, p in parameters.items()}
        self.touched: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            for value in (*args, *(kwargs or {}).values()):
                items = value if isinstance(value, list | tuple) else [value]
                self.touched.update(self._names.get(id(item), "") for item in items)
        return result
