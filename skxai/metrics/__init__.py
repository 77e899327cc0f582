"""Measures of how good an explanation is."""

from ._datamodeling import linear_datamodeling_score
from ._deletion import deletion_gap
from ._distance import explanation_distance
from ._mmd import mmd
from ._ms_ssim import ms_ssim
from ._retrieval import coverage, hit_rate

__all__ = [
    "coverage",
    "deletion_gap",
    "explanation_distance",
    "hit_rate",
    "linear_datamodeling_score",
    "mmd",
    "ms_ssim",
]
