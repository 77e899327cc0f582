"""Example explanations from the Stein kernel."""

from .explainer import KSDExplainer

__all__ = ["KSDExplainer"]
