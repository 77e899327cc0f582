"""Deciding which training labels are wrong."""

from .search import LabelSearch

__all__ = ["LabelSearch"]
