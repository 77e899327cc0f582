"""Example explanations from what training would do without a row."""

from .explainer import InfluenceExplainer
from .representer import RepresenterExplainer
from .tracin import TracInExplainer

__all__ = ["InfluenceExplainer", "RepresenterExplainer", "TracInExplainer"]
