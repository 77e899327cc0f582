"""The classes of what `skxai.wrap` returns for a net. They need the ``torch`` extra.

Saved files name them here, and hold their attributes, so both stay as they are.
"""

from ._utils.optional import require

require("skorch", extra="torch")

from ._models.torch.huggingface import (  # noqa: E402
    PixelValues,
    ProcessImages,
    Tokenize,
)
from ._models.torch.wrapping import (  # noqa: E402
    FunctionLoss,
    LogitClassifier,
    WrappedClassifier,
    WrappedRegressor,
)

__all__ = [
    "FunctionLoss",
    "LogitClassifier",
    "PixelValues",
    "ProcessImages",
    "Tokenize",
    "WrappedClassifier",
    "WrappedRegressor",
]
