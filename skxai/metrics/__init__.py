"""Measures of how good an explanation is."""

from ._retrieval import coverage, hit_rate

__all__ = ["coverage", "hit_rate"]
