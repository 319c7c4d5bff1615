"""The journal of a run, and its output file."""
