"""Local surrogates: simple models fitted to a model's outputs near a query."""

from .image import LimeImageExplainer

__all__ = ["LimeImageExplainer"]
