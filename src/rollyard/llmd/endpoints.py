"""Writes the file from which an Endpoint Picker learns the replicas."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from yarl import URL

from rollyard.types import Role


@dataclass(frozen=True, slots=True)
class Endpoint:
    index: int
    url: str
    role: Role
    kind: str  # "vllm" or "sglang", which tells the picker the names of its metrics
    model: str


def resolve(url: str) -> tuple[str, int]:
    """Return the IPv4 address and the port by which the picker knows a replica. This may block on a name server."""
    parts = URL(url)
    try:
        return socket.gethostbyname(parts.host or ""), parts.port or 80
    except (OSError, UnicodeError):
        return parts.host or "", parts.port or 80


def write_endpoints(path: str, endpoints: Sequence[Endpoint], addresses: Sequence[tuple[str, int]]) -> None:
    """Replace the file in one step, because the picker watches it."""
    has_roles = any(endpoint.role == "prefill" for endpoint in endpoints)
    entries = []
    for endpoint, (host, port) in zip(endpoints, addresses, strict=True):
        labels = {"model": endpoint.model, "llm-d.ai/engine-type": endpoint.kind}
        if has_roles:
            labels["llm-d.ai/role"] = "prefill" if endpoint.role == "prefill" else "decode"
        entries.append({"name": f"replica-{endpoint.index}", "address": host, "port": str(port), "labels": labels})
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".{file.name}.{os.getpid()}")
    temporary.write_text(yaml.safe_dump({"endpoints": entries}, sort_keys=False))
    temporary.replace(file)
