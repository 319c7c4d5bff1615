"""The child process that runs a fleet, and the episodes that can run beside it."""

import asyncio
import contextlib
import logging
import socket
import sys
from typing import Any

import cloudpickle
import uvloop

from rollyard.channel import Channel
from rollyard.chat import Chat
from rollyard.engines.registry import make_engines
from rollyard.episode import Halted, Stage
from rollyard.episode.agents import Cast
from rollyard.episode.troupe import Kit, Part, Troupe
from rollyard.fleet import Fleet, Reply
from rollyard.fleet.pool import Legacy
from rollyard.fleet.remote import Blueprint
from rollyard.tools.shed import Shed


class Host:
    def __init__(self) -> None:
        self.fleet: Fleet | None = None
        self._chat: Chat | None = None
        self._shed: Shed | None = None
        self._troupes: dict[int, tuple[Troupe, contextlib.AsyncExitStack]] = {}

    async def start(self, blueprint: Blueprint, policy: bytes, legacy: Legacy, log_level: int) -> None:
        logging.getLogger("rollyard").setLevel(log_level)
        engines = make_engines(blueprint.urls, None, blueprint.backend, blueprint.options)
        self.fleet = Fleet(engines, cloudpickle.loads(policy), blueprint.patience, blueprint.probe)
        await self.fleet.start(blueprint.llmd, blueprint.options.get("api_key"), legacy)

    async def close(self) -> None:
        fleet, self.fleet = self.fleet, None
        if fleet:
            await fleet.close()
        for number in list(self._troupes):
            await self.dismiss(number)
        if self._shed:
            await self._shed.close()

    async def hire(self, number: int, kit: Kit) -> None:
        assert self.fleet
        if kit.chat and not self._chat:
            self._chat = await asyncio.to_thread(Chat, *kit.chat)
        self._shed = self._shed or Shed(kit.sandbox)
        cast, tools = Cast({name: _unpacked(agent) for name, agent in kit.agents.items()}), map(_unpacked, kit.tools)
        stack = contextlib.AsyncExitStack()
        toolbox = await stack.enter_async_context(self._shed.lend(list(tools)))
        self._troupes[number] = Troupe(Stage(self.fleet, self._chat, toolbox, kit.rules), cast), stack

    async def dismiss(self, number: int) -> None:
        await self._troupes.pop(number)[1].aclose()

    async def play(self, troupe: int, number: int, packed: bytes, *rest: Any) -> bytes | str:
        """The sample and its messages, or why the fleet has halted."""
        try:
            sample, messages = await self._troupes[troupe][0].play(number, Part(cloudpickle.loads(packed), *rest))
        except Halted as halt:
            return str(halt)
        return cloudpickle.dumps((sample, messages()))  # type: ignore[no-any-return]

    async def progress(self, troupe: int) -> dict[int, dict[int, Reply]]:
        return await self._troupes[troupe][0].progress()

    def forget(self, troupe: int, number: int) -> None:
        self._troupes[troupe][0].forget(number)


def _unpacked(item: Any) -> Any:
    return cloudpickle.loads(item) if isinstance(item, bytes) else item


class _ToParent(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self._loop = channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._channel.tell, "log", record.levelno, record.getMessage())


async def _serve(end: socket.socket) -> None:
    channel = await Channel.over(end, host := Host(), "the caller's process")
    logging.getLogger("rollyard").addHandler(_ToParent(channel))
    await channel.listening
    await host.close()


def main() -> None:
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
