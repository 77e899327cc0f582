"""The result objects, with their tables and plots."""

from .examples import ExampleExplanation
from .flipping import FlippingRows
from .goodness import GoodnessOfFit
from .images import ImageExplanation
from .labels import LabelIssues
from .metric import MetricInfluence
from .tables import TabularExplanation
from .texts import TextExplanation

__all__ = [
    "ExampleExplanation",
    "FlippingRows",
    "GoodnessOfFit",
    "ImageExplanation",
    "LabelIssues",
    "MetricInfluence",
    "TabularExplanation",
    "TextExplanation",
]
