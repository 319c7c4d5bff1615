"""Envoy's ext_proc messages, as llm-d's Endpoint Picker uses them. Our client and our own picker share these."""

from collections.abc import Mapping
from typing import Any

from rollyard.errors import require

grpc = require("grpc", "llm-d's protocol", "llmd")
messages = require("envoy.service.ext_proc.v3.external_processor_pb2", "llm-d's protocol", "llmd")

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
DESTINATION, PREFILLER = "x-gateway-destination-endpoint", "x-prefiller-host-port"
CHUNK_BYTES = 62_000  # Envoy takes no larger piece of a body
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 1 << 28)]


def header_map(headers: Mapping[str, str]) -> dict[str, Any]:
    return {"headers": [{"key": key, "raw_value": value.encode()} for key, value in headers.items()]}


def read_headers(headers: Any) -> dict[str, str]:
    return {header.key.lower(): header.raw_value.decode(errors="replace") or header.value for header in headers}


def chunks(body: bytes) -> list[tuple[bytes, bool]]:
    """Cut a body into chunks, each with whether it is the last."""
    starts = range(0, len(body) or 1, CHUNK_BYTES)
    return [(body[start : start + CHUNK_BYTES], start == starts[-1]) for start in starts]
