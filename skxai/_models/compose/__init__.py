"""Pipelines and wrappers: what their parts trained on, and how they combine."""
