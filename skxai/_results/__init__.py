"""The result objects, with their tables and plots."""

from .examples import ExampleExplanation
from .images import ImageExplanation
from .tables import TabularExplanation

__all__ = ["ExampleExplanation", "ImageExplanation", "TabularExplanation"]
