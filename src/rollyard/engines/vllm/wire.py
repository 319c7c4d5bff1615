"""What vLLM's requests and replies have in common over HTTP and in process."""

import logging
from typing import Any

from rollyard.engines.base import Finding, Output, Request
from rollyard.engines.wire import sampling_fields
from rollyard.errors import Failed

log = logging.getLogger("rollyard")
VERSIONS = ("0.32", "0.35")
CPU_STEP_TOKENS = 2048  # vLLM's default


class Params:
    """Makes each request's sampling parameters, every one explicit.

    On a CPU, vLLM dies if it splits the prefill of a request that has a seed. There, `safe_tokens` is what one step
    holds, and a request gets its seed only if all of ours on that replica fit in it together.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.safe_tokens: int | None = None
        self._open_tokens = 0
        self._warned = False

    def findings(self) -> list[Finding]:
        return [] if self.safe_tokens is None else [Finding("note", self._caveat())]

    def open(self, request: Request) -> dict[str, Any]:
        self._open_tokens += _size(request)
        seeded = self.safe_tokens is None or self._open_tokens <= self.safe_tokens
        if not (seeded or self._warned):
            self._warned = True
            log.warning("%s: %s", self._name, self._caveat())
        return {
            "n": 1,
            "max_tokens": request.max_tokens,
            "min_tokens": 0,
            "seed": request.seed if seeded else None,
            "logprobs": 0,
            **sampling_fields(request.sampling),
        }

    def close(self, request: Request) -> None:
        self._open_tokens -= _size(request)

    def _caveat(self) -> str:
        return (
            f"on a CPU, a seed crashes vLLM when a prefill is split, so batches over {self.safe_tokens} tokens get "
            "none and do not repeat; to send all, use --no-enable-chunked-prefill there and --engine-option seeds=true"
        )


def _size(request: Request) -> int:
    return len(request.prompt) + len(request.response) + request.max_tokens


def finish(out: Output, reason: str) -> None:
    if reason not in ("stop", "length", "abort"):
        raise Failed(f"ended the request with the reason {reason!r}")
    out.finish = reason  # type: ignore[assignment]
