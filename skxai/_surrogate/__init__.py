"""Local surrogates: simple models fitted to a model's outputs near a query."""

from .image import LimeImageExplainer
from .tabular import LimeTabularExplainer
from .text import LimeTextExplainer

__all__ = ["LimeImageExplainer", "LimeTabularExplainer", "LimeTextExplainer"]
