"""Every call to a cluster goes through here, and names its context."""

import json
import subprocess
from collections.abc import Sequence
from typing import Any

from kube import Failure

Object = dict[str, Any]


def execute(*words: str, given: str = "", shown: bool = False) -> str:
    """Returns what the program printed, unless that is `shown` as it comes."""
    try:
        done = subprocess.run(words, input=given, capture_output=not shown, text=True, errors="replace")
    except FileNotFoundError:
        raise Failure(f"{words[0]} is not on the PATH: install it") from None
    if done.returncode:
        raise Failure(f"`{' '.join(words)}` failed:\n{done.stderr or done.stdout or ''}".strip())
    return done.stdout or ""


class Kubectl:
    def __init__(self, context: str, namespace: str | None = None, flags: Sequence[str] = ()) -> None:
        if not context:  # kubectl would take it to mean the current one
            raise Failure("--context is empty: give one of `kubectl config get-contexts`")
        if namespace == "":
            raise Failure("--namespace is empty: give a name, or leave it out for the context's own")
        self.words = ["kubectl", f"--context={context}", *([f"--namespace={namespace}"] if namespace else []), *flags]

    def __str__(self) -> str:
        return " ".join(self.words)

    def __call__(self, *words: str, shown: bool = False) -> str:
        return execute(*self.words, *words, shown=shown)

    def send(self, verb: str, item: Object, *flags: str) -> str:
        return execute(*self.words, verb, "--validate=strict", *flags, "--filename=-", given=json.dumps(item)).strip()

    def get(self, kind: str, name: str) -> Object | None:
        return json.loads(self("get", kind, name, "--ignore-not-found", "--output=json") or "null")
