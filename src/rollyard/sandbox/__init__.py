"""Where a model's code runs."""

from rollyard.errors import InputError
from rollyard.process.http_client import is_url
from rollyard.sandbox.base import Program, Run, Sandbox
from rollyard.sandbox.fusion import Fusion
from rollyard.sandbox.local import Local

__all__ = ["Program", "Run", "Sandbox", "make_sandbox"]


def make_sandbox(name: str) -> Sandbox:
    if is_url(name):
        return Fusion(name)
    if name not in ("local", "none"):
        raise InputError(f"the sandbox must be `local`, the URL of a Sandbox Fusion server, or `none`, not {name!r}")
    return Local(isolated=name == "local")
