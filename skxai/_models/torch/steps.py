"""The loss that an overridden `train_step` or `train_step_single` sends backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._utils.pickling import with_attributes
from ..._utils.typing import Estimator
from ..copying import replaced, snapshot
from .link import overrides
from .loading import fixed_randomness
from .modules import modules_of, named_modules, named_parameters
from .tensors import map_tensors, tensors_in

METHODS = "train_step", "train_step_single"


class UnreadableStepError(ValueError):
    """A training step has no one loss, or cannot be run outside training."""


class _Stop(BaseException):
    """Ends a step, past any `except Exception` of the user's."""


class _Backwards(TorchFunctionMode):
    """While active, hands each loss to `receive`, which says if it goes backward."""

    def __init__(self, receive: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._receive = receive

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.backward, torch.autograd.backward):
            losses = tensors_in(args[0])
            seeds = tensors_in([kwargs.get("gradient"), kwargs.get("grad_tensors")])
            pairs = zip(losses, seeds or map(torch.ones_like, losses), strict=True)
            if not self._receive(torch.stack([(a * b).sum() for a, b in pairs]).sum()):
                return None
        return func(*args, **kwargs)


class Step:
    """A net's own training step, run in eval mode as far as its last `backward`."""

    def __init__(self, net: Estimator, X: Any, y: Tensor) -> None:
        """Watch one whole step on a copy of the net, which it is free to change."""
        self._name = f"{type(net).__name__}.{METHODS[overrides(net, METHODS[1])]}"
        twin, states = snapshot(net), []
        updates: list[None] = []

        def state() -> list[Any]:
            writes = [p._version for p in named_parameters(twin).values()]
            return [writes, [m.training for m in named_modules(twin).values()]]

        def note(_: Tensor) -> bool:
            states.append([state(), len(updates)])
            return True

        before, batch = state(), map_tensors(_copied, (X, y))
        with self.refusing(), fixed_randomness(), _Backwards(note):
            try:
                _idle(twin, lambda: updates.append(None)).train_step(batch)
            except Exception:
                if not states:  # what follows the loss may need a real epoch's history
                    raise
        if not states:
            raise self._refusal("it calls no backward")
        if any(each != [before, states[0][1]] for each in states):
            raise self._refusal(
                "it changes the weights, their gradients or a layer's mode on the way"
            )
        self._n_backwards = len(states)

    def _refusal(self, reason: str) -> UnreadableStepError:
        return UnreadableStepError(
            f"{self._name} is overridden, and a row's loss cannot be read from it, as "
            f"{reason}. Put the loss in get_loss and explain a net without that "
            "override, or explain skxai.wrap(net.module_, criterion=loss)."
        )

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Turn a failure of the user's step into a refusal."""
        try:
            yield
        except Exception as error:
            raise self._refusal(f"on its own it raises {error!r}") from error

    def __call__(self, net: Estimator, output: Any, y: Tensor, X: Any) -> Tensor:
        """Return the step's loss, with `output` in place of a forward pass on `X`."""
        losses: list[Tensor] = []

        def collect(loss: Tensor) -> bool:
            losses.append(loss)
            if len(losses) == self._n_backwards:
                raise _Stop
            return False

        twin = _idle(net, lambda: None)
        owner, name = (
            (twin, "infer") if overrides(net, "infer") else (twin.module_, "forward")
        )
        run = getattr(owner, name)

        def forward(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if len(args) == 1 and not kwargs else args or kwargs
            return output if _is_same(given, X) else run(*args, **kwargs)

        with_attributes(owner, {name: forward})
        with suppress(_Stop), _Backwards(collect):
            twin.train_step(map_tensors(_copied, (X, y)))
        return torch.stack(losses).sum()


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _is_same(given: Any, X: Any) -> bool:
    """Tell whether a step passes on a batch as it is, and wants no gradient by it."""
    if isinstance(X, Tensor):
        is_plain = isinstance(given, Tensor) and not given.requires_grad
        return is_plain and X.equal(given.to(X))
    if isinstance(X, dict) and isinstance(given, dict):
        return given.keys() == X.keys() and all(_is_same(given[k], X[k]) for k in X)
    if isinstance(X, list | tuple) and isinstance(given, list | tuple):
        return len(given) == len(X) and all(map(_is_same, given, X))
    return given is X


def _idle(net: Estimator, on_update: Callable[[], None]) -> Estimator:
    """Return a net with the same weights, that a step neither trains nor logs."""

    def update(*_: Any, **__: Any) -> None:
        on_update()

    def step(closure: Callable[[], Any] | None = None) -> Any:
        return closure() if closure else on_update()

    parts: dict[str, Any] = {
        name: replaced(module, train=lambda mode=True: None, zero_grad=update)
        for name, module in modules_of(net).items()
    }
    for name, value in vars(net).items():
        if isinstance(value, torch.optim.Optimizer):
            parts[name] = replaced(value, step=step, zero_grad=update)
        elif isinstance(value, torch.amp.GradScaler):
            parts[name] = torch.amp.GradScaler("cpu", enabled=False)
    return replaced(net, callbacks_=[], history_=_last_batch(net), **parts)


def _last_batch(net: Estimator) -> Any:
    """Return a history with an open batch, for a step to read and write."""
    history = type(net.history)(net.history[:-1])
    history.new_epoch()
    history.record("epoch", len(history))
    history.new_batch()
    return history
