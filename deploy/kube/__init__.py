"""The parts of kuberay.py."""


class Failure(Exception):
    """Its text is all that the user sees."""
