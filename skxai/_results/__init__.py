"""The result objects, with their tables and plots."""

from .examples import ExampleExplanation
from .images import ImageExplanation

__all__ = ["ExampleExplanation", "ImageExplanation"]
