"""What leaves torch, which on a GPU would cross to the host. A test counts it too."""

from torch.overrides import TorchFunctionMode


class Leaving(TorchFunctionMode):
    """Counts the bytes of tensors that become arrays or Python's numbers."""

    total = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in {"numpy", "__array__", "item", "tolist", "__float__"}:
            self.total += args[0].nbytes
        return func(*args, **kwargs or {})
