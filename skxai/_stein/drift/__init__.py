"""Whether new rows and their labels are like the training set.

A model tells its training rows from fresh ones: it is surer of them, and its hidden
layers, vocabulary and encodings were fitted to them. So rows are compared as the user
gave them, in a space that does not know which of them trained the model.
"""

from .permutation import Draws
from .reference import Reference

__all__ = ["Draws", "Reference"]
