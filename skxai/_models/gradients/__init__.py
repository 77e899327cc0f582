"""A classifier's features at a layer, and the gradient of log p(y | x) there."""

from .base import Gradients, GradientSource

__all__ = ["GradientSource", "Gradients"]
