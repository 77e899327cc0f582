"""The result objects, with their tables and plots."""

from .examples import ExampleExplanation

__all__ = ["ExampleExplanation"]
