"""What "last" means: the latest linear layer that the net's output depends on."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._utils.typing import Rows
from .factors import CONVOLUTIONS
from .loading import LOCK
from .modules import named_parameters, unfrozen
from .running import Runner
from .taps import as_layer
from .tensors import leaves_behind, nodes_behind, swapped, tensors_in

_AFFINE = (F.linear, *CONVOLUTIONS)
#: A layer's weight, or the shape of one that is computed afresh in each pass.
Key: TypeAlias = Tensor | tuple[int, ...]


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _matches(weight: Tensor, key: Key | None) -> bool:
    return (
        _base(weight) is key if isinstance(key, Tensor) else key in (None, weight.shape)
    )


class Call(NamedTuple):
    """One run of a linear or convolutional layer."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    output: Tensor
    #: The output's node, which later in-place layers do not change.
    node: Any


class Recording(TorchFunctionMode):
    """While active, records the affine layers, or those with one `key`.

    Given a key, it also starts a new graph at each of their inputs.
    """

    def __init__(self, key: Key | None = None) -> None:
        super().__init__()
        self._key = key
        self.calls: list[Call] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        layer, given = as_layer(func, args, kwargs := kwargs or {})
        if layer not in _AFFINE or not _matches(given["weight"], self._key):
            return func(*args, **kwargs)
        x = given["input"]
        if self._key is not None:
            torch.set_grad_enabled(True)
            leaf = x.detach().clone().requires_grad_()
            (args, kwargs), x = swapped((args, kwargs), [x], [leaf]), leaf
        output = func(*args, **kwargs)
        node = _base(output).grad_fn
        self.calls.append(Call(x, given["weight"], given.get("bias"), output, node))
        return output


class LastLayer(NamedTuple):
    """How to find the layer in any forward pass, and what it is."""

    key: Key
    #: Its place among the calls with that key, counted from the end.
    place: int
    #: The parameters that its weight and bias are, or are computed from.
    parameters: list[str]
    has_bias: bool
    #: Whether it runs once for each row, and not for each pixel or token.
    is_dense: bool
    #: Whether it reads the module's input, so that nothing is hidden before it.
    is_first: bool


def find_layers(runner: Runner, rows: Rows) -> tuple[Call | None, LastLayer | None]:
    """Return the first and last affine layers behind the output, if there are any."""
    recording, parameters = Recording(), named_parameters(runner.net)
    with LOCK, unfrozen(runner.net), torch.enable_grad():
        run = runner.run(runner.batch(rows), lambda: recording)
        behind, ids = nodes_behind([run.raw]), set(map(id, parameters.values()))
        # A product of two weights, as where LoRA's are merged, is no layer.
        weights = nodes_behind(call.weight for call in recording.calls)
        calls = [
            call
            for call in recording.calls
            if call.node in behind - weights and leaves_behind([call.weight]) & ids
        ]
        if not calls:
            return None, None
        # An expert that only some rows are routed to is no layer of the others.
        n = run.batch.size
        shared = [
            c for c in calls if any(size % n == 0 for size in c.output.shape[:-1])
        ]
        last = (shared or calls)[-1]
        sources = leaves_behind(tensors_in([last.weight, last.bias]))
    key = _base(last.weight) if id(_base(last.weight)) in ids else last.weight.shape
    alike = [call for call in recording.calls if _matches(call.weight, key)]
    given = map(_base, tensors_in(run.batch.fields))
    return calls[0], LastLayer(
        key,
        next(i for i, call in enumerate(alike) if call is last) - len(alike),
        [name for name, p in parameters.items() if id(p) in sources],
        has_bias=last.bias is not None,
        is_dense=last.output.numel() == run.batch.size * len(last.weight),
        is_first=len(calls) == 1 and any(_base(last.input) is field for field in given),
    )
