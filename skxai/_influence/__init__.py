"""Example explanations from what training would do without a row."""

from .explainer import InfluenceExplainer

__all__ = ["InfluenceExplainer"]
