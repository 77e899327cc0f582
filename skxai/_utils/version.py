"""The version of skxai."""

__version__ = "0.2.0"
