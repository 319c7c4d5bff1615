"""The child process that runs a fleet, and the episodes that can run beside it."""

import logging
import socket
import sys

import cloudpickle
import uvloop

from rollyard.channel import Channel, LogsTo
from rollyard.crew.desk import Desk
from rollyard.episode.venue import Venue
from rollyard.fleet import Fleet
from rollyard.fleet.blueprint import Blueprint
from rollyard.fleet.legacy import Legacy


class Host:
    def __init__(self) -> None:
        self.fleet: Fleet | None = None

    async def start(self, blueprint: Blueprint, policy: bytes, legacy: Legacy, log_level: int) -> None:
        logging.getLogger("rollyard").setLevel(log_level)
        engines = [blueprint.engine(str(url)) for url in blueprint.urls]
        self.fleet = Fleet(engines, cloudpickle.loads(policy), blueprint)
        self.venue, self.desk = Venue(self.fleet), Desk(self.fleet)
        await self.fleet.start(legacy)

    async def close(self) -> None:
        fleet, self.fleet = self.fleet, None
        if fleet:
            await fleet.close()
            await self.venue.close()


async def _serve(end: socket.socket) -> None:
    channel = await Channel.over(end, host := Host(), "the caller's process")
    logging.getLogger("rollyard").addHandler(LogsTo(channel))
    await channel.listening
    await host.close()


def main() -> None:
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
