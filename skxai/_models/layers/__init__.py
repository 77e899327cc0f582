"""Per-row gradients of a network's parameters, layer by layer and factored."""

from .base import LayerChoice, Network, Pass
from .blocks import Flat, Outer, Probe, joined, prefers_factors

__all__ = [
    "Flat",
    "LayerChoice",
    "Network",
    "Outer",
    "Pass",
    "Probe",
    "joined",
    "prefers_factors",
]
