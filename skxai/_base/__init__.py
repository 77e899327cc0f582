"""The contract that every explainer keeps, written once."""

from .examples import ExampleExplainer
from .explainer import BaseExplainer, explain

__all__ = ["BaseExplainer", "ExampleExplainer", "explain"]
