"""A yard's open tools. They last from one call to the next, so an index is built and a server started only once."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollyard.errors import InputError
from rollyard.process.limits import GRACE_S, AcquireSlot, CallLimiter
from rollyard.process.usercode import in_thread
from rollyard.tools.base import Tool
from rollyard.tools.code import Code
from rollyard.tools.config import read_tools
from rollyard.tools.function import Function
from rollyard.tools.toolbox import Toolbox
from rollyard.tools.verl import VerlTool, is_verl_tool

Source = str | os.PathLike[str] | Tool | Callable[..., Any]
IDLE_SOURCES = 16  # that stay open beside those in use


@dataclass(slots=True, eq=False)
class _Entry:
    source: object  # held, so that its id stays its own
    gates: dict[Tool, CallLimiter] = field(default_factory=dict)
    users: int = 0

    async def close(self) -> None:
        for tool, gate in self.gates.items():
            await gate.drain()
            with contextlib.suppress(Exception):  # the others must still be closed
                await gate.surely(tool.close())


class ToolCache:
    def __init__(self, sandbox: str, shared: Callable[[Tool], AcquireSlot] | None = None) -> None:
        self._sandbox, self._shared, self._lock = sandbox, shared, asyncio.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    @contextlib.asynccontextmanager
    async def lend(self, sources: Sequence[Source]) -> AsyncIterator[Toolbox]:
        lent: list[_Entry] = []
        try:
            async with self._lock:
                for source in sources:
                    lent.append(await self._entry(source))
                    lent[-1].users += 1
                for key in [key for key, entry in self._entries.items() if not entry.users][:-IDLE_SOURCES]:
                    await self._entries.pop(key).close()
            yield Toolbox({tool: gate for entry in lent for tool, gate in entry.gates.items()})
        finally:
            for entry in lent:
                entry.users -= 1

    async def close(self) -> None:
        """A call that was interrupted gets a moment to release what its episodes hold."""
        for _ in range(int(GRACE_S * 100)):
            if not any(entry.users for entry in self._entries.values()):
                break
            await asyncio.sleep(0.01)
        entries, self._entries = self._entries, {}
        await asyncio.gather(*(entry.close() for entry in entries.values()))

    async def _entry(self, source: Source) -> _Entry:
        key: Any = source if hasattr(source, "__self__") else id(source)  # a bound method is new each time
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            key = path.resolve(), path.read_bytes() if path.is_file() else None
        if (entry := self._entries.pop(key, None)) is None:
            entry = _Entry(source)
            try:
                for tool in await in_thread(lambda: _tools(source)):
                    if isinstance(tool, Code):
                        tool._use(self._sandbox)
                    shared = self._shared(tool) if self._shared else None
                    entry.gates[tool] = CallLimiter(tool.concurrency, tool.rate, tool.timeout_s, shared)
                    await tool.open()
            except BaseException:
                await entry.close()
                raise
        self._entries[key] = entry
        return entry


def _tools(source: Any) -> list[Tool]:
    if isinstance(source, str | os.PathLike):
        return read_tools(Path(source).expanduser())
    if isinstance(source, Tool):
        return [source]
    if is_verl_tool(source):
        return [VerlTool(source)]
    if callable(source) and not isinstance(source, type):
        return [Function(source)]
    raise InputError(f"a tool must be a function, a Tool, a verl tool or a YAML file, not {str(source)[:80]}")
