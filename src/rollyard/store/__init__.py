"""The journal of a run, and its output file."""

__version__ = "0.1.0"  # the release number, which every stored file records
