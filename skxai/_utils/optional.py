"""Optional dependencies, which `import skxai` must not load."""

import importlib
import sys
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}. Run: pip install "skxai[{extra}]"'
        ) from error


def is_instance(obj: object, qualified_name: str) -> bool:
    """Test `obj` against a class such as ``"torch.Tensor"`` without importing it."""
    module, _, name = qualified_name.rpartition(".")
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))
