"""Our standing with llm-d: which replicas it has been told of, and whether it is to be asked now."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from yarl import URL

from rollyard.errors import SetupError, Stopped, Unavailable
from rollyard.llmd.endpoints import Member, address_of, write_endpoints
from rollyard.schedule.choice import Llmd

if TYPE_CHECKING:
    from rollyard.llmd.client import Pick

log = logging.getLogger("rollyard")
REST_S = 5.0  # after a fault, before it is asked again
RETRY_S = 0.25  # the same, when there is nothing to fall back on


class Picked(NamedTuple):
    replica: int
    prefiller: int | None
    pick: "Pick"


class Link:
    def __init__(self, setting: Llmd) -> None:
        self.setting = setting
        self.name = f"llm-d's {'picker' if setting.mode == 'picker' else 'gateway'} at {setting.address}"
        self.fallbacks = 0
        self.announced_at = 0.0
        self._client = None
        if setting.mode == "picker":
            from rollyard.llmd.client import PickerClient

            self._client = PickerClient(setting.address, setting.timeout_s)
        self._indices: dict[str, int] = {}
        self._model, self._fault = "", ""
        self._failing_since: float | None = None
        self._rests_until = 0.0
        self._announcing = asyncio.Lock()

    async def announce(self, members: Sequence[Member]) -> None:
        """These are the replicas that may get work."""
        async with self._announcing:
            addresses = await asyncio.to_thread(lambda: [address_of(member.url) for member in members])
            self._indices = {f"{url.host}:{url.port}": m.number for m in members for url in [URL(m.url)]}
            self._indices |= {f"{host}:{port}": m.number for m, (host, port) in zip(members, addresses, strict=True)}
            self._model = members[0].model if members else self._model
            if path := self.setting.endpoints:
                try:
                    await asyncio.to_thread(write_endpoints, path, members, addresses)
                except OSError as error:
                    raise SetupError(f"llm-d's endpoints file {path} cannot be written: {error}") from error
            self.announced_at = time.monotonic()

    async def is_usable(self) -> bool:
        """False if our own policy is to take this request. If it may not, this waits, and in the end raises."""
        if (rest_s := self._rests_until - time.monotonic()) <= 0:
            return True
        if self.setting.falls_back:
            self.fallbacks += 1
            return False
        if self._failing_since is not None and time.monotonic() - self._failing_since >= self.setting.timeout_s:
            raise Stopped(f"{self.name} {self._fault}, and the scheduler's setting has fallback=error")
        await asyncio.sleep(rest_s)
        return True

    def failed(self, fault: str, since: float) -> None:
        if self._failing_since is None:
            self._failing_since = since
            if self.setting.falls_back:
                log.warning("%s %s; rollyard's own scheduler takes over until it is back", self.name, fault)
        self._fault, self._rests_until = fault, time.monotonic() + (REST_S if self.setting.falls_back else RETRY_S)

    def worked(self) -> None:
        if self._failing_since is not None and time.monotonic() >= self._rests_until:
            self._failing_since = None
            log.info("%s is back", self.name)

    async def pick(self, tokens: Sequence[int], max_tokens: int, salt: str | None = None) -> Picked | None:
        """None if our own policy is to take this request."""
        assert self._client
        while await self.is_usable():
            began = time.monotonic()
            try:
                pick = await self._client.pick(self._model, tokens, max_tokens, salt)
            except Unavailable as error:
                self.failed(str(error), began)
                continue
            if pick.endpoint in self._indices:
                self.worked()
                return Picked(self._indices[pick.endpoint], self._indices.get(pick.prefiller), pick)
            pick.report(False)
            self.failed(f"chose {pick.endpoint}, which is not a replica of ours that is up", began)
        return None

    async def close(self) -> None:
        if self._client:
            await self._client.close()
