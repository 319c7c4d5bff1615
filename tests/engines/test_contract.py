"""The contract on each adapter that runs without a peer. `tests/peers` runs it on real vLLM and SGLang."""

import time

import pytest

from rollyard.engines.contract import EngineContract
from rollyard.engines.embedded.packed import PackedRunner
from rollyard.engines.registry import make_engines
from rollyard.process.http import listen, start_server
from rollyard.serve.embedded import EngineServer

STEP_S = 0.02  # the contract aborts a request of 300 tokens, which must not finish first on a busy machine


@pytest.fixture
def slow_steps(monkeypatch):
    step = PackedRunner.step

    def slow_step(runner):
        time.sleep(STEP_S)
        return step(runner)

    monkeypatch.setattr(PackedRunner, "step", slow_step)


class TestServers(EngineContract):
    @pytest.fixture(
        params=[("vllm", {}), ("vllm", {"token_route": False}), ("sglang", {}), ("sglang", {"cumulative": False})],
        ids=["vllm", "vllm-completions", "sglang", "sglang-incremental"],
    )
    async def engine(self, request, fake):
        kind, settings = request.param
        (engine,) = make_engines([fake(kind, step_s=STEP_S, **settings).url], None, None, {})
        yield engine
        await engine.close()


class TestEmbedded(EngineContract):
    @pytest.fixture
    async def engine(self, model, slow_steps):
        (engine,) = make_engines([], model, None, {})
        yield engine
        await engine.close()


class TestEmbeddedServer(EngineContract):
    @pytest.fixture
    async def engine(self, model, slow_steps):
        (inner,) = make_engines([], model, None, {})
        await inner.start()
        runner = await start_server(EngineServer(inner, "key", None).handle, listen("127.0.0.1", 0))
        (engine,) = make_engines([f"127.0.0.1:{runner.addresses[0][1]}"], None, None, {"api_key": "key"})
        yield engine
        await engine.close()
        await runner.cleanup()
        await inner.close()
