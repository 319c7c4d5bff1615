"""The file from which an Endpoint Picker learns the replicas."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml
from yarl import URL

from rollyard.types import Role


class Member(NamedTuple):
    number: int
    url: str
    role: Role
    kind: str  # "vllm" or "sglang", which tells the picker the names of its metrics
    model: str


def address_of(url: str) -> tuple[str, int]:
    """The picker takes only IPv4 addresses, and names a replica by one. It may block on a name server."""
    parts = URL(url)
    try:
        return socket.gethostbyname(parts.host or ""), parts.port or 80
    except (OSError, UnicodeError):
        return parts.host or "", parts.port or 80


def write_endpoints(path: str, members: Sequence[Member], addresses: Sequence[tuple[str, int]]) -> None:
    """The picker watches the file, so it is replaced whole."""
    split, entries = any(member.role == "prefill" for member in members), []
    for member, (host, port) in zip(members, addresses, strict=True):
        labels = {"model": member.model, "llm-d.ai/engine-type": member.kind}
        if split:
            labels["llm-d.ai/role"] = "prefill" if member.role == "prefill" else "decode"
        entries.append({"name": f"replica-{member.number}", "address": host, "port": str(port), "labels": labels})
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    draft.write_text(yaml.safe_dump({"endpoints": entries}, sort_keys=False))
    draft.replace(file)
