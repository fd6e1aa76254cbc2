"""The release, which every saved model records."""

__version__ = "0.4.0"
