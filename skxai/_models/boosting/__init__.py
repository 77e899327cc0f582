"""Adapters for gradient boosting, one file for each library."""
