"""Running a net's module on batches, as it runs when it predicts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._utils.typing import Estimator, Rows
from . import loading
from .link import Squashing
from .modules import named_modules, named_parameters
from .tensors import Batch, main_tensor, map_fields

#: Makes what is to be active during a forward pass, such as a mode or a hook.
Watcher = Callable[[], AbstractContextManager[Any]]
_DROPOUTS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout


class Output(NamedTuple):
    """A forward pass."""

    batch: Batch
    #: All that the module returned.
    whole: Any
    #: Its main tensor with a first axis for the rows, before any final `squash`.
    raw: Tensor
    squash: str


class _NoDropout(TorchFunctionMode):
    """Turns off the dropout of a module that does not pass on its eval mode."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func in _DROPOUTS else func(*args, **kwargs or {})


class Runner:
    """Loads and runs batches. It learns the module's habits from a few rows."""

    #: Whether the output, without fixed seeds, would change from call to call.
    is_random = False
    #: Whether a row's output depends on the rest of its batch, as through padding.
    mixes_rows = False
    #: Whether the module takes a batch of one row.
    takes_one_row = True
    #: Whether the loader gives other rows on each call, despite fixed seeds.
    is_unrepeatable = False
    _floats: frozenset[str] = frozenset()
    _has_images = _channels_last = False
    _may_squash = True
    _row_shape: tuple[int, ...] | None = None

    def __init__(self, net: Estimator, rows: Rows, *, takes_log: bool = False) -> None:
        """With `takes_log`, the logs of output probabilities stand for logits."""
        self.net, self.takes_log = net, takes_log
        weights = next(iter(named_parameters(net).values()), torch.empty(0))
        self.dtype, self.device = weights.dtype.to_real(), weights.device
        # cuDNN has no backward pass for these in eval mode.
        self._is_recurrent = any(
            isinstance(module, nn.RNNBase) for module in named_modules(net).values()
        )
        with torch.no_grad(), loading.fixed_randomness():
            self._inspect(rows)

    def _inspect(self, rows: Rows) -> None:
        self.run(pair := next(self.batches(rows, 2)))  # a misfit of shapes shows here
        batch = self.batch(rows)
        map_fields(self._note_float, batch.fields)
        self.first = self.run(self.batch(rows))
        self.is_random = not self.agrees(self.run(self.batch(rows)).raw)
        if self.is_random:
            self.first = self.run(batch)
            self.is_unrepeatable = not self.agrees(self.run(self.batch(rows)).raw)
        self._row_shape = self.first.raw.shape[1:] if batch.size > 1 else None
        self._may_squash = bool(self.first.squash)
        try:
            # Padding shows in short rows alone. Otherwise any two rows will do.
            n = batch.size if loading.has_loader(self.net, rows) else 2
            alone = zip(range(n), self.batches(rows, 1), strict=False)
            raw = torch.cat([self.run(row).raw for _, row in alone])
            self.mixes_rows = not self.agrees(raw)
        except (ValueError, IndexError, AssertionError):
            self.takes_one_row = False
            self.mixes_rows = not self.agrees(self.run(pair).raw)
        # Convolutions and pooling run about twice as fast in this layout, but a
        # module that calls `view` on a feature map cannot take it.
        if self._has_images:
            with suppress(ValueError):
                fields = map_fields(_channels_last, self.batch(rows).fields)
                self.run(Batch(fields, batch.size))
                self._channels_last = True

    def agrees(self, raw: Tensor) -> bool:
        """Tell whether these are the first raw outputs of the rows examined."""
        first = self.first.raw
        tolerance = max(1e-4, 8 * torch.finfo(first.dtype).eps) * first.abs().max()
        return bool((raw - first[: len(raw)]).abs().max() <= tolerance)

    def _note_float(self, name: str, tensor: Tensor) -> None:
        # Integer queries are then cast, where otherwise they are taken for tokens.
        if tensor.is_floating_point():
            self._floats |= {name}
        self._has_images |= tensor.ndim == 4

    def batches(self, inputs: Rows, size: int) -> Iterator[Batch]:
        """Yield `inputs` in order, as tensors that the net can take."""
        for fields, _, n in loading.load(self.net, inputs, size):
            yield Batch(map_fields(self._to_tensor, fields), n)

    def batch(self, inputs: Rows) -> Batch:
        """Return a few rows as one batch."""
        return next(self.batches(inputs, 2**16))

    def _to_tensor(self, name: str, field: Any) -> Tensor:
        tensor = loading.to_tensor(field)
        if tensor.is_floating_point() or name in self._floats:
            tensor = tensor.to(self.dtype)
        tensor = tensor.to(self.device)
        return _channels_last(name, tensor) if self._channels_last else tensor

    def run(self, batch: Batch, *watchers: Watcher) -> Output:
        """Run the module."""
        squashing = Squashing()
        with ExitStack() as stack:
            if self.is_random:
                stack.enter_context(loading.fixed_randomness(*self._generators()))
                stack.enter_context(_NoDropout())
            if self._is_recurrent and self.device.type == "cuda":
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            if self._may_squash:
                stack.enter_context(squashing)
            for watcher in watchers:
                stack.enter_context(watcher())
            whole = self._infer(batch)
        main = main_tensor(whole)
        if not main.isfinite().all():
            raise ValueError(
                "The net's output is not finite. Either X contains NaN or infinity, "
                "which the net cannot take, or its weights do."
            )
        squash, raw = squashing.undo(main)
        if self.takes_log:
            squash, raw = "softmax", main.clamp_min(torch.finfo(main.dtype).tiny).log()
        if batch.size == 1 and self._row_shape is not None:  # which `squeeze` loses
            raw = raw.reshape(1, *self._row_shape)
        return Output(batch, whole, raw, squash)

    def _generators(self) -> list[torch.Generator]:
        is_cuda = self.device.type == "cuda"
        return [torch.cuda.default_generators[self.device.index]] if is_cuda else []

    def _infer(self, batch: Batch) -> Any:
        try:
            return self.net.infer(batch.fields)
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:
            found = map_fields(lambda _, x: (tuple(x.shape), x.dtype), batch.fields)
            raise ValueError(
                f"The net failed on a batch of shape and type {found}: {error}"
            ) from error


def _channels_last(_: str, tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
