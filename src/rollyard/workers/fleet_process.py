"""The child process that runs a fleet, and the episodes that can run beside it."""

import logging
import socket
import sys

import cloudpickle
import uvloop

from rollyard.fleet import Fleet
from rollyard.fleet.config import FleetConfig
from rollyard.fleet.snapshot import FleetSnapshot
from rollyard.process.rpc import Channel, LogForwarder
from rollyard.workers.fleet_endpoint import FleetEndpoint
from rollyard.workers.runner_server import RunnerServer


class Host:
    def __init__(self) -> None:
        self.fleet: Fleet | None = None

    async def start(self, fleet_config: FleetConfig, policy: bytes, snapshot: FleetSnapshot, log_level: int) -> None:
        logging.getLogger("rollyard").setLevel(log_level)
        engines = [fleet_config.engine(str(url)) for url in fleet_config.urls]
        self.fleet = Fleet(engines, cloudpickle.loads(policy), fleet_config)
        self.runner_server, self.endpoint = RunnerServer(self.fleet), FleetEndpoint(self.fleet)
        await self.fleet.start(snapshot)

    async def close(self) -> None:
        fleet, self.fleet = self.fleet, None
        if fleet:
            await fleet.close()
            await self.runner_server.close()


async def _serve(end: socket.socket) -> None:
    channel = await Channel.over(end, host := Host(), "the caller's process")
    logging.getLogger("rollyard").addHandler(LogForwarder(channel))
    await channel.listening
    await host.close()


def main() -> None:
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
