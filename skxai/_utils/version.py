"""The version of skxai."""

__version__ = "0.1.0"
