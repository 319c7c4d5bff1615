"""The contract on each adapter that runs without a peer. `tests/peers` runs it on real vLLM and SGLang."""

import pytest

from rollyard.engines.contract import EngineContract
from rollyard.engines.registry import make_engines


class TestServers(EngineContract):
    @pytest.fixture(
        params=[("vllm", {}), ("vllm", {"token_route": False}), ("sglang", {}), ("sglang", {"cumulative": False})],
        ids=["vllm", "vllm-completions", "sglang", "sglang-incremental"],
    )
    async def engine(self, request, fake):
        dialect, settings = request.param
        (engine,) = make_engines([fake(dialect, step_s=0.003, **settings).url], None, None, {})
        yield engine
        await engine.close()


class TestEmbedded(EngineContract):
    @pytest.fixture
    async def engine(self, model):
        (engine,) = make_engines([], model, None, {})
        yield engine
        await engine.close()
