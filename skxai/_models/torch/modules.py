"""The modules that a skorch net holds, and their parameters."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..._utils.typing import Estimator


def modules_of(net: Estimator) -> dict[str, nn.Module]:
    """Return a net's modules by attribute. A subclass may add others to `module_`."""
    others = {
        name: value
        for name, value in vars(net).items()
        if name.endswith("_") and isinstance(value, nn.Module)
    }
    return {"module_": net.module_} | others


def _prefix(attribute: str) -> str:
    return "" if attribute == "module_" else f"{attribute}."


def named_modules(net: Estimator) -> dict[str, nn.Module]:
    """Name every submodule. Those outside `module_` start with their attribute."""
    return {
        f"{_prefix(attribute)}{name}".rstrip("."): part
        for attribute, module in modules_of(net).items()
        if attribute != "criterion_"
        for name, part in module.named_modules()
    }


def named_parameters(net: Estimator) -> dict[str, Tensor]:
    """Name each float parameter once, in the same way."""
    found: dict[int, tuple[str, Tensor]] = {}
    for owner, module in named_modules(net).items():
        for name, parameter in module.named_parameters(owner, recurse=False):
            if parameter.is_floating_point() or parameter.is_complex():
                found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


def state_dict(net: Estimator) -> dict[str, Any]:
    """Return the weights of all the modules, named in the same way."""
    return {
        _prefix(attribute) + key: value
        for attribute, module in modules_of(net).items()
        if attribute != "criterion_"
        for key, value in module.state_dict().items()
    }


def load_state_dict(net: Estimator, weights: Mapping[str, Any]) -> None:
    """Load what `state_dict` returned, or the state dict of `module_` alone."""
    rest = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    for attribute, module in reversed(modules_of(net).items()):
        prefix = _prefix(attribute)
        keys = [key for key in rest if key.startswith(prefix)]
        if keys:
            module.load_state_dict({k.removeprefix(prefix): rest.pop(k) for k in keys})


def make_leaves(parameters: Iterable[Tensor]) -> None:
    """Cut the graph that a copy of a TorchScript module has back to the original."""
    for parameter in parameters:
        if not parameter.is_leaf:
            parameter.detach_().requires_grad_()


def uncompiled(module: nn.Module) -> nn.Module:
    """Take `torch.compile` off a module and its parts, as it hides their layers."""
    module = dict(module.named_children()).get("_orig_mod", module)
    for name, child in module.named_children():
        if (plain := uncompiled(child)) is not child:
            setattr(module, name, plain)
    return module


@contextmanager
def unfrozen(net: Estimator) -> Iterator[None]:
    """Let autograd see every parameter for a while."""
    frozen = [p for p in named_parameters(net).values() if not p.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_()
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
