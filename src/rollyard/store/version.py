"""The release number, which every stored file records."""

__version__ = "0.1.0"
