import asyncio

import pytest

from fake import rows
from picking import listed
from rollyard import AsyncYard, Sampling, Yard
from splitting import long_rows
from trainable import versions_of

both = pytest.mark.parametrize("kind", ["vllm", "sglang"])
LONG = Sampling(max_tokens=150)


@both
@pytest.mark.parametrize("mode", ["keep", "recompute", "drain"])
async def test_requests_go_to_the_gateway_and_weights_to_each_replica(trainable, gateway, weights, kind, mode):
    pool = [trainable(kind, length=150, step_s=0.005, load_s=load_s) for load_s in (0.01, 0.1)]
    async with AsyncYard([replica.url for replica in pool], scheduler=gateway.setting()) as yard:
        running = asyncio.create_task(yard.generate(rows(4), n=4, sampling=LONG))
        for version in (1, 2):
            while not running.done() and sum(len(c.sent) > 2 for r in pool for c in list(r.running.values())) < 16:
                await asyncio.sleep(0.002)
            await yard.update_weights(weights(version), mode=mode)
        batch = await running
    assert all(len(set(versions_of(sample))) == (1 if mode == "drain" else 3) for sample in batch)
    assert len(set(gateway.paths)) == 1 and len(gateway.paths) == sum(len(replica.calls) for replica in pool)
    assert [replica.held for replica in pool] == [2, 2]
    assert sum(len(call.sent) for replica in pool for call in replica.calls) == sum(s.generated_tokens for s in batch)


@both
async def test_a_replica_that_restarts_behind_the_gateway_gives_no_wrong_token(trainable, gateway, weights, kind):
    pool = [trainable(kind, length=150) for _ in range(2)]
    async with AsyncYard([replica.url for replica in pool], scheduler=gateway.setting()) as yard:
        await yard.update_weights(weights(1))
        running = asyncio.create_task(yard.generate(rows(8), sampling=LONG))
        for _ in range(2):
            await asyncio.sleep(0.1)
            await asyncio.to_thread(pool[0].restart)
        assert all(set(versions_of(sample)) == {1} for sample in await running)


def test_a_replica_that_hangs_behind_the_gateway_holds_no_sample_for_ever(trainable, gateway):
    pool = [trainable(), trainable()]
    with Yard([replica.url for replica in pool], scheduler=gateway.setting(), stall_s=0.5) as yard:
        pool[0].hung = True
        assert all(versions_of(sample) for sample in yard.generate(rows(6)))


@pytest.mark.parametrize("status", [500, 503])
def test_a_gateway_that_fails_is_bypassed_unless_that_is_forbidden(trainable, gateway, caplog, status, monkeypatch):
    monkeypatch.setattr("rollyard.fleet.fleet.MAX_ATTEMPTS", 3)
    replica, gateway.status = trainable(), status
    with Yard([replica.url], scheduler=gateway.setting("timeout_s=1&fallback=error")) as yard:
        errors = [sample.error for sample in yard.generate(rows(3))]
        assert (
            all("no healthy upstream" in error and "fallback=error" in error for error in errors) and not replica.calls
        )
    with Yard([replica.url], scheduler=gateway.setting()) as yard:
        assert all(versions_of(sample) for sample in yard.generate(rows(3)))
    assert ["own scheduler takes over" in message for message in caplog.messages] == [True]


def test_with_roles_the_split_is_left_to_llm_ds_sidecar(exchange, gateway):
    prefill, decode = (exchange.replica("vllm", role) for role in ("prefill", "decode"))
    with Yard([prefill.name, decode.name], scheduler=gateway.setting()) as yard:
        assert all(versions_of(sample) for sample in yard.generate(long_rows(3)))
    assert listed(gateway.endpoints, "prefill") == [f"127.0.0.1:{prefill.port}"]
    assert (len(gateway.paths), prefill.received) == (3, [])
