"""The tests that every back end passes. Subclass `EngineContract` as `Test...` in a pytest module, with
pytest-asyncio in auto mode, and give it a fixture `engine` whose model has at least 256 tokens and 512 of context."""

import asyncio
import uuid
from typing import Any

import numpy as np

from rollyard.engines.base import Engine, Output, Request
from rollyard.engines.probes import follows_temperature
from rollyard.errors import Refused
from rollyard.types import Sampling

PROMPT = np.arange(20, 220, dtype=np.int32)


def _request(tokens: int, seed: int = 1, salt: str | None = None, **sampling: Any) -> Request:
    settings = Sampling(**{"ignore_eos": True, **sampling})
    return Request(uuid.uuid4().hex, PROMPT, settings, max_tokens=tokens, sample_seed=seed, cache_salt=salt)


async def _run(engine: Engine, request: Request) -> Output:
    await engine.generate(request, out := Output())
    return out


async def _start_long_request(engine: Engine) -> tuple[Request, Output, asyncio.Task[None]]:
    request, out = _request(300), Output()
    task = asyncio.create_task(engine.generate(request, out))
    while len(out.tokens) < 2 and not task.done():
        await asyncio.sleep(0.002)
    assert not task.done(), "tokens must be seen before the request ends"
    return request, out, task


async def _until_idle(engine: Engine) -> None:
    async with asyncio.timeout(45):
        while (await engine.load()).running:
            await asyncio.sleep(0.05)


class EngineContract:
    """The checks of `Engine`'s docstrings. Set a flag to False if the engine lacks that feature."""

    honours_seeds = True
    counts_cached_tokens = True

    async def test_start_describes_the_replica_and_can_be_repeated(self, engine: Engine) -> None:
        info, again = await engine.start(), await engine.start()
        assert info.kind and info.models and (info.context_tokens or 512) >= 512
        assert (info.models, info.weights) == (again.models, again.weights)

    async def test_the_budget_is_exact_and_each_token_has_a_logprob(self, engine: Engine) -> None:
        await engine.start()
        out = await _run(engine, _request(7))
        assert (len(out.tokens), len(out.logprobs), out.finish) == (7, 7, "length")
        assert all(-1e4 < logprob <= 0 for logprob in out.logprobs)

    async def test_tokens_name_the_loaded_weights(self, engine: Engine) -> None:
        info = await engine.start()
        versions = list((await _run(engine, _request(3))).versions)
        assert versions in ([], [(0, info.weights)]) or (info.weights is None and len(versions) == 1)

    async def test_a_stop_token_ends_the_turn_and_is_kept(self, engine: Engine) -> None:
        await engine.start()
        whole = await _run(engine, _request(6, temperature=0))
        out = await _run(engine, _request(6, temperature=0, ignore_eos=False, stop_token_ids=[whole.tokens[3]]))
        assert out.finish == "stop" and out.tokens == whole.tokens[: whole.tokens.index(whole.tokens[3]) + 1]

    async def test_a_continuation_goes_on_from_its_tokens(self, engine: Engine) -> None:
        await engine.start()
        whole, request = await _run(engine, _request(8, temperature=0)), _request(4, temperature=0)
        request.response = np.array(whole.tokens[:4], np.int32)
        rest = await _run(engine, request)
        assert rest.tokens == whole.tokens[4:]
        np.testing.assert_allclose(rest.logprobs, whole.logprobs[4:], atol=0.05)

    async def test_seeds_tell_samples_apart_and_repeat(self, engine: Engine) -> None:
        await engine.start()
        one, other, again = await asyncio.gather(
            *(_run(engine, _request(12, seed, temperature=2)) for seed in (1, 2, 1))
        )
        assert one.tokens != other.tokens
        assert one.tokens == again.tokens or not self.honours_seeds

    async def test_settings_stay_with_their_request(self, engine: Engine) -> None:
        await engine.start()
        alone = await _run(engine, _request(6, temperature=0))
        batched, _ = await asyncio.gather(
            _run(engine, _request(6, temperature=0)), _run(engine, _request(9, temperature=2))
        )
        assert batched.tokens == alone.tokens

    async def test_logprobs_include_the_temperature(self, engine: Engine) -> None:
        await engine.start()
        assert await follows_temperature(engine)

    async def test_a_salt_has_its_own_cache(self, engine: Engine) -> None:
        await engine.start()
        salt, other = uuid.uuid4().hex, uuid.uuid4().hex
        cached = [(await _run(engine, _request(1, salt=each))).cached_tokens or 0 for each in (salt, salt, other)]
        assert (cached[0], cached[2]) == (0, 0)
        assert cached[1] >= len(PROMPT) // 2 or not self.counts_cached_tokens

    async def test_an_abort_keeps_the_tokens(self, engine: Engine) -> None:
        await engine.start()
        request, out, task = await _start_long_request(engine)
        seen = out.tokens[:]
        await engine.abort(request.id)
        await task
        assert out.finish == "abort" and out.tokens[: len(seen)] == seen and len(out.logprobs) == len(out.tokens) < 300
        await engine.abort(request.id)
        await _until_idle(engine)

    async def test_a_cancellation_keeps_the_tokens_and_frees_the_engine(self, engine: Engine) -> None:
        await engine.start()
        _, out, task = await _start_long_request(engine)
        task.cancel()
        await asyncio.wait([task])
        kept = len(out.tokens)
        await _until_idle(engine)
        assert task.cancelled() and 2 <= kept == len(out.tokens) == len(out.logprobs)
        assert (await _run(engine, _request(2))).finish == "length"

    async def test_an_id_outside_the_vocabulary_is_refused_and_does_no_harm(self, engine: Engine) -> None:
        await engine.start()
        request = _request(2)
        request.prompt = np.array([5, 2**30], np.int32)
        (outcome,) = await asyncio.gather(_run(engine, request), return_exceptions=True)
        assert isinstance(outcome, Refused), outcome
        assert (await _run(engine, _request(2))).finish == "length"
