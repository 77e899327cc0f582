"""Summaries of a data set by a few of its rows."""

from .graph_selector import GraphInfluenceSelector
from .selector import PrototypeSelector

__all__ = ["GraphInfluenceSelector", "PrototypeSelector"]
