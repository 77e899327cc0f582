"""Explainers for scikit-learn and skorch models that behave like estimators."""

from . import metrics
from ._base import explain
from ._influence import InfluenceExplainer, RepresenterExplainer, TracInExplainer
from ._prototypes import GraphInfluenceSelector, PrototypeSelector
from ._results import ExampleExplanation
from ._stein import KSDExplainer

__all__ = [
    "ExampleExplanation",
    "GraphInfluenceSelector",
    "InfluenceExplainer",
    "KSDExplainer",
    "PrototypeSelector",
    "RepresenterExplainer",
    "TracInExplainer",
    "explain",
    "metrics",
]
