"""Helpers that know nothing about models or explanations."""
