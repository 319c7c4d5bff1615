"""Every call to a cluster goes through here, and names its context."""

import json
import subprocess
from collections.abc import Sequence
from typing import Any

from kube import Failure

Object = dict[str, Any]


def execute(*argv: str, stdin: str = "", stream: bool = False) -> str:
    """Run a program, and return what it printed. With `stream`, its output goes to the terminal instead."""
    try:
        result = subprocess.run(argv, input=stdin, capture_output=not stream, text=True, errors="replace")
    except FileNotFoundError:
        raise Failure(f"{argv[0]} is not on the PATH: install it") from None
    if result.returncode:
        raise Failure(f"`{' '.join(argv)}` failed:\n{result.stderr or result.stdout or ''}".strip())
    return result.stdout or ""


class Kubectl:
    def __init__(self, context: str, namespace: str | None = None, flags: Sequence[str] = ()) -> None:
        if not context:  # kubectl would take it to mean the current one
            raise Failure("--context is empty: give one of `kubectl config get-contexts`")
        if namespace == "":
            raise Failure("--namespace is empty: give a name, or leave it out for the context's own")
        self.argv = ["kubectl", f"--context={context}", *([f"--namespace={namespace}"] if namespace else []), *flags]

    def __str__(self) -> str:
        return " ".join(self.argv)

    def __call__(self, *argv: str, stream: bool = False) -> str:
        return execute(*self.argv, *argv, stream=stream)

    def send(self, verb: str, item: Object, *flags: str) -> str:
        return execute(*self.argv, verb, "--validate=strict", *flags, "--filename=-", stdin=json.dumps(item)).strip()

    def get(self, kind: str, name: str) -> Object | None:
        return json.loads(self("get", kind, name, "--ignore-not-found", "--output=json") or "null")
