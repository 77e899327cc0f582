"""From a module's output to the probabilities or the prediction that its net gives.

The *raw* output is the module's, before any softmax or sigmoid that ends it. All that
follows is done again in double precision, where a confident row does not saturate.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from skorch.dataset import Dataset
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from ..._utils.arrays import widest_float
from ..._utils.typing import Array, Estimator
from ..copying import replaced
from ..links import are_probabilities
from .tensors import to_numpy

Squash = Callable[[Tensor], Tensor]

softmax: Squash = partial(torch.softmax, dim=-1)
log_softmax: Squash = partial(torch.log_softmax, dim=-1)
SQUASHES: dict[str, Squash] = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    "sigmoid": torch.sigmoid,
}
_STEP = 1e-3


class Squashing(TorchFunctionMode):
    """While active, remembers what went into each softmax and sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[str, Tensor, Tensor, int]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in SQUASHES and args and result.ndim <= 2:
            self._calls.append((name, args[0], result, _version(result)))
        return result

    def undo(self, output: Tensor) -> tuple[str, Tensor]:
        """Return the name of the function that gave `output`, if any, and its input."""
        for name, before, after, version in self._calls:
            is_it = output is after or output._base is after
            is_whole = output.numel() == after.numel() and _version(after) == version
            if is_it and is_whole:
                logits = before.reshape(output.shape)
                again = SQUASHES[name](logits.detach()).to(output.dtype)
                if torch.allclose(again, output, atol=1e-2):  # along the same axis
                    return name, logits
        return "", output


def _version(tensor: Tensor) -> int:
    """Count the changes made to a tensor in place."""
    return 0 if tensor.is_inference() else tensor._version


def overrides(net: Estimator, *methods: str) -> bool:
    """Tell whether any of these methods of the net is the user's."""
    owners = (getattr(getattr(net, name), "__module__", "") for name in methods)
    return not all(owner.startswith(("skorch.", "skxai.")) for owner in owners)


class Link:
    """Differentiably turns raw outputs into log-probabilities, or predictions."""

    def __init__(
        self,
        net: Estimator,
        squash: str,
        raw: Tensor,
        n_outputs: int,
        is_classifier: bool,
    ) -> None:
        """Learn the link from the `raw` outputs of a few rows."""
        self._net, self.squash = net, squash
        self._n_outputs, self._is_classifier = n_outputs, is_classifier
        #: A method of the user's that turns the module's output into the net's.
        self.override = ""
        self.dtype = widest_float(raw)
        try:
            self._respond(raw.to(self.dtype))
        except RuntimeError:  # the nonlinearity has weights of its own
            self.dtype = raw.dtype
        values, logits = self._unsquashed(raw.to(self.dtype))
        # skorch gives a custom loss no nonlinearity, so its "probabilities" are logits.
        promised = isinstance(net.criterion_, nn.NLLLoss | nn.BCELoss)
        if values[0].numel() == n_outputs:
            self._gives_logits = not (promised or callable(net.predict_nonlinearity))
        else:
            self._gives_logits = not are_probabilities(to_numpy(values)) and (
                not promised or are_probabilities(to_numpy(values.exp()))
            )
        #: Whether probabilities are taken as they come, with no logits behind them.
        self.reads_probabilities = (
            is_classifier and logits is None and not self._gives_logits
        )

    def module_output(self, raw: Tensor) -> Tensor:
        """Return what the module gives."""
        return SQUASHES[self.squash](raw) if self.squash else raw

    def _respond(self, raw: Tensor) -> Tensor:
        output, net = self.module_output(raw), self._net
        if callable(nonlinearity := net.predict_nonlinearity):
            return nonlinearity(output)
        if nonlinearity == "auto" and self._is_classifier:
            if isinstance(net.criterion_, nn.CrossEntropyLoss):
                return softmax(output)
            if isinstance(net.criterion_, nn.BCEWithLogitsLoss):
                return output.sigmoid()
        return output

    def _unsquashed(self, raw: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return what the net predicts, and any logits that it is the softmax of."""
        with Squashing() as squashing:
            values = self._respond(raw)
        squash, logits = squashing.undo(values)
        is_binary = values[0].numel() == self._n_outputs
        return values, logits if squash and is_binary == (squash == "sigmoid") else None

    def probabilities(self, raw: Tensor) -> Array:
        """Return what the net calls probabilities, with a column for each class."""
        values = to_numpy(self._respond(raw.to(self.dtype)))
        if values[0].size > self._n_outputs:
            return values
        return np.column_stack([1 - values.ravel(), values.ravel()])

    def call(self, method: str, raw: Tensor) -> Array:
        """Call a method of the net, as if its module had given these raw outputs."""
        twin = replaced(
            self._net,
            module_=nn.Identity(),
            dataset=Dataset,
            iterator_valid=DataLoader,
            batch_size=-1,
        )
        for name in list(vars(twin)):
            if name.startswith(("iterator_valid__", "dataset__")):
                del vars(twin)[name]
        return getattr(twin, method)(self.module_output(raw.detach()).cpu())

    def _overridden(self, raw: Tensor, output: int) -> Tensor:
        values = np.array(self.call(self.override, raw), dtype=float)
        return self.read(torch.from_numpy(values).to(raw), output)

    def read(self, values: Tensor, output: int, *, are_logits: bool = False) -> Tensor:
        """Turn what the net predicts into one output's log-probabilities or column."""
        n = len(values)
        if self._is_classifier and values[0].numel() == 2 * self._n_outputs > 2:
            values = values.reshape(n, 2, -1)[..., output]  # as skorch stacks them
        elif values[0].numel() == self._n_outputs:
            values = values.reshape(n, -1)[:, output, None]
            if not self._is_classifier:
                return values
            values = torch.cat([0 * values if are_logits else 1 - values, values], 1)
        if are_logits:
            return log_softmax(values)
        return values.clamp_min(torch.finfo(values.dtype).tiny).log()

    def __call__(self, raw: Tensor, output: int) -> Tensor:
        """Return (rows, classes) log-probabilities, or (rows, 1) predictions."""
        raw = raw.to(self.dtype)
        if self.override:
            return self._linearised(raw, output)
        if not self._is_classifier:
            return self.read(self._respond(raw), output)
        values, logits = self._unsquashed(raw)
        if logits is not None:
            return self.read(logits, output, are_logits=True)
        return self.read(values, output, are_logits=self._gives_logits)

    def _linearised(self, raw: Tensor, output: int) -> Tensor:
        """Call the user's method, which may leave torch, and difference it."""
        fixed, (n, width) = raw.detach(), (len(raw), raw[0].numel())
        values = self._overridden(fixed, output)
        if not raw.requires_grad:
            return values
        steps = _STEP * torch.eye(width).to(raw).reshape(width, 1, *raw.shape[1:])
        moved = torch.cat([fixed + steps, fixed - steps]).flatten(0, 1)
        ends = self._overridden(moved, output).view(2, width, n, -1)
        slopes = (ends[0] - ends[1]) / (2 * _STEP)
        return values + torch.einsum("nw,wnk->nk", (raw - fixed).view(n, -1), slopes)

    def follow(self, method: str, raw: Tensor, own: Tensor, output: int) -> bool:
        """Make the link give `own`, the result of the user's `method`, if it can."""
        expected = self.read(own.to(raw.device, self.dtype), output)
        for self.override in "", method:
            with suppress(Exception):  # the method may need more than the output
                if self._agree(self(raw, output), expected):
                    return True
        self.override = ""
        return False

    def _agree(self, found: Tensor, own: Tensor) -> bool:
        if self._is_classifier:
            return bool((found.exp() - own.exp()).abs().max() < 1e-4)
        return bool((found - own).abs().max() <= 1e-4 * own.abs().max())


def nll_of_logits(
    link: Link, criterion: Any
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the criterion as a function of the raw outputs, if it is a cross-entropy.

    skorch adds an epsilon to probabilities, under which a badly wrong row would seem to
    have no gradient.
    """
    if type(criterion) is nn.NLLLoss and link.squash in ("softmax", "log_softmax"):
        return lambda raw, y: criterion(log_softmax(raw), y)
    if type(criterion) is nn.BCELoss and link.squash == "sigmoid":
        return partial(
            F.binary_cross_entropy_with_logits,
            weight=criterion.weight,
            reduction=criterion.reduction,
        )
    return None
