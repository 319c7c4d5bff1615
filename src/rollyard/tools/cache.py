"""This module keeps a yard's tools open between rollouts, so that an index is built or a server started only once."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollyard.process.limits import GRACE_S, AcquireSlot, CallLimiter
from rollyard.process.tasks import in_thread
from rollyard.tools.base import Tool
from rollyard.tools.code import Code
from rollyard.tools.config import load_tools
from rollyard.tools.toolbox import Toolbox

Source = str | os.PathLike[str] | Tool | Callable[..., Any]
MAX_IDLE_SOURCES = 16  # beyond this many unused sources, the least recently used are closed


@dataclass(slots=True, eq=False)
class _OpenSource:
    """This entry holds the tools that one source gave, and counts the rollouts that use them."""

    source: Source  # a reference, so that no other object gets its id
    limiters: dict[Tool, CallLimiter] = field(default_factory=dict)
    users: int = 0

    async def close(self) -> None:
        for tool, limiter in self.limiters.items():
            await limiter.drain()
            with contextlib.suppress(Exception):  # the others must still be closed
                await limiter.run_cleanup(tool.close())


class ToolCache:
    """This cache opens each source of tools once. `shared_slots` applies a tool's limits across worker processes."""

    def __init__(self, sandbox: str, shared_slots: Callable[[Tool], AcquireSlot] | None = None) -> None:
        self._sandbox, self._shared_slots = sandbox, shared_slots
        self._lock = asyncio.Lock()
        self._entries: dict[Hashable, _OpenSource] = {}

    @contextlib.asynccontextmanager
    async def use(self, sources: Sequence[Source]) -> AsyncIterator[Toolbox]:
        """Yield a toolbox with the tools of these sources, which stay open while it is in use."""
        in_use: list[_OpenSource] = []
        try:
            async with self._lock:
                for source in sources:
                    in_use.append(await self._get_or_open(source))
                    in_use[-1].users += 1
                idle = [key for key, entry in self._entries.items() if not entry.users]
                for key in idle[:-MAX_IDLE_SOURCES]:
                    await self._entries.pop(key).close()
            yield Toolbox({tool: limiter for entry in in_use for tool, limiter in entry.limiters.items()})
        finally:
            for entry in in_use:
                entry.users -= 1

    async def close(self) -> None:
        """Close every tool, after giving an interrupted rollout a moment to release what its episodes hold."""
        for _ in range(int(GRACE_S * 100)):
            if not any(entry.users for entry in self._entries.values()):
                break
            await asyncio.sleep(0.01)
        entries, self._entries = self._entries, {}
        await asyncio.gather(*(entry.close() for entry in entries.values()))

    async def _get_or_open(self, source: Source) -> _OpenSource:
        key: Any = source if hasattr(source, "__self__") else id(source)  # a bound method is new each time
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            key = path.resolve(), path.read_bytes() if path.is_file() else None
        if (entry := self._entries.pop(key, None)) is None:
            entry = _OpenSource(source)
            try:
                for tool in await in_thread(lambda: load_tools(source)):
                    if isinstance(tool, Code):
                        tool._set_default_sandbox(self._sandbox)
                    acquire_slot = self._shared_slots(tool) if self._shared_slots else None
                    entry.limiters[tool] = CallLimiter(tool.concurrency, tool.rate, tool.timeout_s, acquire_slot)
                    await tool.open()
            except BaseException:
                await entry.close()
                raise
        self._entries[key] = entry
        return entry
