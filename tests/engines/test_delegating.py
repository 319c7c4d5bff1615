import asyncio

import numpy as np
import pytest

from rollyard import Sampling
from rollyard.engines import Output, Request
from rollyard.engines.delegating import ProxyEngine
from rollyard.engines.registry import make_engines


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_an_abort_reaches_the_replica_that_has_the_request_after_the_replicas_change(fake, kind):
    """The busy replica stands in for the proxy too, as if the proxy had chosen it."""
    idle, busy = fake(kind), fake(kind, step_s=0.05)
    engines = make_engines([idle.url, busy.url], None, None, {})
    await asyncio.gather(*(engine.start() for engine in engines))
    gateway, out = ProxyEngine(busy.url), Output()
    gateway.set_replicas(engines[:1])
    request = Request("id", np.array([5], np.int32), Sampling(ignore_eos=True), max_tokens=900, sample_seed=0)
    generating = asyncio.create_task(gateway.generate(request, out))
    while not (out.tokens or generating.done()):
        await asyncio.sleep(0.01)
    gateway.set_replicas(engines)
    await gateway.abort(request.id)
    await generating
    await asyncio.gather(*(engine.close() for engine in (gateway, *engines)))
    (call,) = busy.calls
    assert call.aborted and out.finish == "abort" and not idle.calls
