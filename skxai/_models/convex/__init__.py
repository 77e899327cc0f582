"""The training objectives of linear and kernel models."""

from ..._utils.typing import Array, Rows
from ..base import Model
from .kernel import KERNEL_MODELS, kernel_model
from .linear import LINEAR_MODELS, linear_model
from .objective import ConvexModel, Objective

__all__ = ["CONVEX_MODELS", "ConvexModel", "Objective", "convex_model"]

CONVEX_MODELS = (*LINEAR_MODELS, *KERNEL_MODELS)


def convex_model(
    model: Model, inputs: Rows, targets: Array, weights: Array
) -> ConvexModel:
    """Describe what one of `CONVEX_MODELS` minimised on these rows."""
    describe = (
        kernel_model if isinstance(model.estimator, KERNEL_MODELS) else linear_model
    )
    return describe(model, inputs, targets, weights)
