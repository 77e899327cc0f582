"""Measures of how good an explanation is."""

from ._datamodeling import linear_datamodeling_score
from ._mmd import mmd
from ._retrieval import coverage, hit_rate

__all__ = ["coverage", "hit_rate", "linear_datamodeling_score", "mmd"]
