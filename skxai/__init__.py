"""Explainers for scikit-learn and skorch models that behave like estimators."""

from . import metrics
from ._base import explain
from ._influence import InfluenceExplainer, RepresenterExplainer, TracInExplainer
from ._models.wrap import wrap
from ._prototypes import GraphInfluenceSelector, PrototypeSelector
from ._results import (
    ExampleExplanation,
    FlippingRows,
    GoodnessOfFit,
    ImageExplanation,
    LabelIssues,
    MetricInfluence,
    TabularExplanation,
    TextExplanation,
)
from ._stein import KSDExplainer
from ._surrogate import LimeImageExplainer, LimeTabularExplainer, LimeTextExplainer
from ._utils.version import __version__

__all__ = [
    "ExampleExplanation",
    "FlippingRows",
    "GoodnessOfFit",
    "GraphInfluenceSelector",
    "ImageExplanation",
    "InfluenceExplainer",
    "KSDExplainer",
    "LabelIssues",
    "LimeImageExplainer",
    "LimeTabularExplainer",
    "LimeTextExplainer",
    "MetricInfluence",
    "PrototypeSelector",
    "RepresenterExplainer",
    "TabularExplanation",
    "TextExplanation",
    "TracInExplainer",
    "__version__",
    "explain",
    "metrics",
    "wrap",
]
