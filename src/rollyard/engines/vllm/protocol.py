"""The parts of vLLM's requests and weight updates that are the same over HTTP and in process."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from rollyard.engines.base import Finding, Output, Request
from rollyard.engines.control import Bucket, Receiver, Rendezvous
from rollyard.engines.wire import sampling_fields
from rollyard.errors import Failed, log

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
        self.open_requests = self._open_tokens = 0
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
        self.open_requests += 1
        self._open_tokens += tokens
        try:
            yield {**params, "logprobs": 0, **sampling_fields(request.sampling)}
        finally:
            self.open_requests -= 1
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


class VllmControl(Receiver):
    """The steps of an update, as calls of vLLM's routes. A subclass says how a route is called."""

    def __init__(self) -> None:
        self._joined = False

    @abstractmethod
    async def _call(self, route: str, **fields: Any) -> None: ...

    @abstractmethod
    async def _is_paused(self) -> bool: ...

    def can_freeze(self, out: Output) -> bool:
        """Return whether tokens arrive one by one. With --stream-interval they do not, and no route says so."""
        return 2 <= len(out.tokens) < 1.5 * out.bursts

    async def pause(self, flush: bool) -> None:
        await self._call("pause", mode="keep", clear_cache=flush)

    async def load(self, folder: str, label: str) -> None:
        await self._call("collective_rpc", method="reload_weights", kwargs={"weights_path": folder})
        await self._set_label(label)

    async def resume(self) -> None:
        await self._call("resume")

    async def sleep(self, discard: bool) -> None:
        await self._call("sleep", level=2 if discard else 1, mode="keep")

    async def wake(self, weights_only: bool) -> None:
        await self._call("wake_up", tags=["weights"] if weights_only else [])

    async def join(self, group: Rendezvous, rank: int) -> None:
        if self._joined:
            await self._call("shutdown_weight_transfer_engine")
        await self._call("init_weight_transfer_engine", init_info=group.init_fields(rank))
        self._joined = True

    async def begin(self, broadcast: bool) -> None:
        if not broadcast:
            await self._call("init_weight_transfer_engine", init_info={})
        await self._call("start_weight_update")

    async def receive(self, bucket: Bucket) -> None:
        names, dtypes, shapes = bucket.columns()
        info = {"names": names, "dtype_names": dtypes, "shapes": shapes}
        if not bucket.group:
            info["ipc_handles_pickled"] = bucket.handles
        await self._call("update_weights", update_info=info)

    async def end(self, label: str) -> None:
        await self._call("finish_weight_update")
        await self._set_label(label)

    async def _set_label(self, label: str) -> None:
        """Set the label, and check that it did not land on an engine that has restarted with its initial weights."""
        await self._call("update_weight_version", new_version=label)
        if not await self._is_paused():
            raise Failed("was restarted or resumed during the update")
