"""Adapters for scikit-learn's own models, one file for each kind."""
