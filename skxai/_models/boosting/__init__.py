"""Gradient boosting: a file for each library, and the mathematics that they share."""
