"""Per-row gradients of a network's parameters, layer by layer and factored."""

from .base import LayerChoice, Network, Pass
from .blocks import Lookup, Outer, prefers_factors

__all__ = ["LayerChoice", "Lookup", "Network", "Outer", "Pass", "prefers_factors"]
