"""From a yard's options to its fleet: launching, finding and building the engines."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import tempfile
from pathlib import Path

from rollyard.cluster.launch import CLIENT_OPTIONS, Launch
from rollyard.engines.base import Engine
from rollyard.engines.registry import make_engines
from rollyard.errors import SetupError
from rollyard.fleet import Fleet, discovery
from rollyard.fleet.config import FleetConfig
from rollyard.process.tasks import in_thread
from rollyard.yard.config import YardConfig


async def make_fleet(config: YardConfig, launched: contextlib.ExitStack) -> Fleet:
    """Return a fleet that has not been started. Closing `launched` stops the engines that were launched for it."""
    fleet_config, given = config.fleet, list[str | Engine](config.engines)
    if config.launch:
        endpoints, fleet_config = await _launch(config.launch, fleet_config, launched)
        given = [f"file:{endpoints}"]
    named = [item for item in given if not discovery.is_source(item)]
    sources = [str(item) for item in given if discovery.is_source(item)]
    listed = await discovery.first(sources, 0 if named else fleet_config.timeouts.pool_s)
    named += dict.fromkeys(url for urls in listed.values() for url in urls if url not in named)
    if sources and not named:
        raise SetupError(f"{', '.join(sources)} has listed no replica for {fleet_config.timeouts.pool_s:g} s")
    engines = await asyncio.to_thread(
        make_engines, named, config.model_name, fleet_config.backend, fleet_config.options
    )
    if not named:  # the options were for the engine in this process, and not for servers that join it later
        fleet_config = dataclasses.replace(fleet_config, backend=None, options={})
    urls = [item if isinstance(item, str) else None for item in named] or [None]
    return Fleet(engines, config.policy, dataclasses.replace(fleet_config, urls=urls, listed=listed))


async def _launch(launch: Launch, config: FleetConfig, launched: contextlib.ExitStack) -> tuple[Path, FleetConfig]:
    """Start the engines. Return the file that lists them, and the configuration of a fleet that is their client."""
    from rollyard.cluster.supervisor import Supervisor

    admin_key = os.environ.get("ROLLYARD_ADMIN_KEY") or secrets.token_hex(16)
    options = {"api_key": os.environ.get("ROLLYARD_API_KEY"), "admin_key": admin_key} | dict(launch.options)
    endpoints = Path(launched.enter_context(tempfile.TemporaryDirectory(prefix="rollyard-")), "endpoints")
    supervisor = Supervisor(dataclasses.replace(launch, options=options), endpoints)
    launched.callback(supervisor.close)
    await in_thread(supervisor.start)
    # The pool must wait long enough for a replica that is being started again.
    pool_s = config.timeouts.pool_s + round(2 * (supervisor.start_s or 0))
    timeouts = dataclasses.replace(config.timeouts, pool_s=pool_s)
    client_options = {name: options[name] for name in CLIENT_OPTIONS if name in options}
    return endpoints, dataclasses.replace(config, backend=None, options=client_options, timeouts=timeouts)
