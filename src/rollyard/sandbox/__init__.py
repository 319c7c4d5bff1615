"""Sandboxes run the code that a model writes, for the code tool and the code reward."""

from rollyard.errors import InputError
from rollyard.process.http import is_url
from rollyard.sandbox.base import Program, Sandbox
from rollyard.sandbox.fusion import FusionSandbox
from rollyard.sandbox.local import LocalSandbox

__all__ = ["Program", "Sandbox", "make_sandbox"]


def make_sandbox(name: str) -> Sandbox:
    if is_url(name):
        return FusionSandbox(name)
    if name not in ("local", "none"):
        raise InputError(f"the sandbox must be `local`, the URL of a Sandbox Fusion server, or `none`, not {name!r}")
    return LocalSandbox(isolated=name == "local")
