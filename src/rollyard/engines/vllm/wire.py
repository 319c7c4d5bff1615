"""The parts of vLLM's requests and responses that are the same over HTTP and in process."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from rollyard.engines.base import Finding, Output, Request
from rollyard.engines.wire import sampling_fields
from rollyard.errors import Failed

log = logging.getLogger("rollyard")
VERSIONS = ("0.32", "0.35")
CPU_STEP_TOKENS = 2048  # vLLM's default max_num_batched_tokens on a CPU


class ParamsBuilder:
    """Builds the sampling parameters of a request, with every field explicit so that no default of the model applies.

    On a CPU, vLLM dies if it chunks the prefill of a request that has a seed. There, `unsplit_tokens` is what one
    step holds, and a request gets its seed only if all of our open requests on that replica fit in it together.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.unsplit_tokens: int | None = None
        self._open_tokens = 0
        self._warned = False

    def findings(self) -> list[Finding]:
        return [] if self.unsplit_tokens is None else [Finding("note", self._caveat())]

    @contextlib.contextmanager
    def open(self, request: Request) -> Iterator[dict[str, Any]]:
        """Give the parameters, and count the request as open until the block ends."""
        tokens = len(request.prompt) + len(request.response) + request.max_tokens
        seeded = self.unsplit_tokens is None or self._open_tokens + tokens <= self.unsplit_tokens
        if not (seeded or self._warned):
            self._warned = True
            log.warning("%s: %s", self._name, self._caveat())
        params = {"n": 1, "max_tokens": request.max_tokens, "min_tokens": 0, "seed": request.seed if seeded else None}
        self._open_tokens += tokens
        try:
            yield {**params, "logprobs": 0, **sampling_fields(request.sampling)}
        finally:
            self._open_tokens -= tokens

    def _caveat(self) -> str:
        return (
            f"on a CPU, a seed crashes vLLM when a prefill is split, so batches over {self.unsplit_tokens} tokens get "
            "none and do not repeat; to send all, use --no-enable-chunked-prefill there and --engine-option seeds=true"
        )


def set_finish(out: Output, reason: str) -> None:
    if reason not in ("stop", "length", "abort"):
        raise Failed(f"ended the request with the reason {reason!r}")
    out.finish = reason  # type: ignore[assignment]
