"""This package holds the parts of kuberay.py."""


class Failure(Exception):
    """This error is shown to the user as its message alone, without a traceback."""
