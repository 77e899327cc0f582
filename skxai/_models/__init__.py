"""The only code that looks inside a user's model."""

from .._utils.typing import Estimator, Rows
from .base import Model
from .function import FunctionModel
from .wrappers import is_function, is_net, split_pipeline

__all__ = ["Model", "adapt"]


def adapt(estimator: Estimator, X: Rows, batch_size: int | None) -> tuple[Model, Rows]:
    """Return the adapter for a fitted estimator, and `X` as its last step gets it."""
    steps, final = split_pipeline(estimator)
    if is_net(final):
        from .net import NetModel

        model: Model = NetModel(steps, final, batch_size)
    elif is_function(final):
        model = FunctionModel(steps, final)
    else:
        model = Model(steps, final)
    return model, model.prepare(X, reset=True)
