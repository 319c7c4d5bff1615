"""What a change of weights does to one replica. Its gate is closed, or it is down."""

import asyncio
import time
from collections.abc import Callable

from rollyard.errors import RollyardError
from rollyard.fleet.replica import InflightRequest, Replica
from rollyard.fleet.versions import Mark, Release, stamp


async def interrupt(replica: Replica, stays: Callable[[InflightRequest], bool] | None = None) -> None:
    """End the requests that are not to be frozen. Each keeps its tokens, and goes on when the gate opens.

    One without a token is hung up on: it may not have been admitted yet, and an abort would then miss it.
    """
    replica.engine.poll()
    legs = [leg for leg in replica.legs if not (stays and leg.out.tokens and stays(leg))]
    for leg in legs:
        leg.interrupted = True
        if not leg.out.tokens:
            leg.cut()
    await asyncio.gather(*(replica.engine.abort(leg.id) for leg in legs if leg.out.tokens))
    while not replica.legs.isdisjoint(legs):
        await asyncio.sleep(0.001)


def hang_up(replica: Replica) -> None:
    for leg in replica.legs:
        leg.interrupted = True
        leg.cut()


def adopt(replica: Replica, release: Release) -> None:
    """The replica has loaded these weights, and is still paused."""
    replica.engine.poll()
    for leg in replica.legs:
        leg.marks.append(Mark(len(leg.out.tokens), release.label, release.version))
    replica.release, replica.weights = release, release.label


async def resume(replica: Replica) -> None:
    if replica.asleep:
        await replica.control.wake(weights_only=False)
    await replica.control.resume()
    replica.tainted = replica.asleep = False
    replica.pulse.idle(time.monotonic())


def holds(replica: Replica, release: Release) -> bool:
    held = replica.release is release or release.version == 0
    return held and replica.weights == release.label and not (replica.tainted or replica.asleep)


async def catch_up(replica: Replica, release: Release, limit_s: float) -> str | None:
    """Bring a replica that has just answered to this release. Returns why that could not be done."""
    if holds(replica, release):
        return None
    if release.folder is None:
        return "they are in no folder"
    if stamp(release.folder) != release.stamp:
        return f"{release.folder} has changed"
    try:
        async with asyncio.timeout(limit_s):
            replica.tainted = True
            await interrupt(replica)
            await replica.control.pause(flush=True)
            if replica.asleep:
                await replica.control.wake(weights_only=True)
            replica.loaded = release.folder
            await replica.control.load(release.folder, release.label or "default")
            if stamp(release.folder) != release.stamp:
                return f"{release.folder} has changed"
            adopt(replica, release)
            await resume(replica)
    except (RollyardError, TimeoutError) as error:
        return f"it {str(error) or 'gave no answer'}"
    return None
