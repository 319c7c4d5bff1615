"""`rollyard serve`."""

import signal
from typing import Annotated

from typer import Option

from rollyard.cli import options
from rollyard.errors import InputError

GRACE_S = 30.0


def serve(
    engines: options.Engines = None,
    picker: Annotated[bool, Option("--picker", help="Be Envoy's ext_proc picker, as llm-d's is.")] = False,
    host: Annotated[str, Option(metavar="ADDRESS", help="To listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 9002,
    scheduler: options.Scheduler = "rollyard",
    pool_wait: Annotated[
        float, Option(metavar="SECONDS", help="How long requests wait while no replica is up.")
    ] = 60.0,
    engine_option: options.EngineOptions = None,
) -> None:
    """Choose the replica for each request that passes through Envoy."""
    if not (picker and engines):
        raise InputError("pass --picker, and an --engine for each replica")
    import asyncio

    import uvloop

    from rollyard.engines.registry import make_engines
    from rollyard.fleet.broker import Broker
    from rollyard.serve.picker import Picker

    async def main() -> None:
        settings, stop = options.engine_options(engine_option), asyncio.Event()
        make_engines(engines, None, None, settings)  # for its complaints
        server = Picker(broker := Broker(scheduler, settings, judges=True), pool_wait)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        try:
            bound, up = await server.start(engines, host, port), sum(seat.up for seat in broker.seats)
            print(f"picking on {host}:{bound} among {len(engines)} replicas, of which {up} are up", flush=True)
            await stop.wait()
        finally:
            await server.close(GRACE_S)

    uvloop.run(main())
