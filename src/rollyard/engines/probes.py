"""One-token requests that find out what a replica does not report. A result of None means unknown."""

import asyncio
import re
import uuid
from collections.abc import Iterable

import numpy as np

from rollyard.engines.base import Engine, Info, Output, Request
from rollyard.errors import Refused, RollyardError
from rollyard.types import Sampling

TIMEOUT_S = 15.0
# Low ids exist in every vocabulary, and make nonsense, after which no model is sure of the next token.
_PROMPTS = [
    np.arange(start, start + 7 * step, step, dtype=np.int32) for start, step in ((11, 7), (60, -6), (5, 9), (30, 4))
]
_GREEDY = Sampling(temperature=0.0, ignore_eos=True)
_NEAR_ZERO = Sampling(temperature=0.02, ignore_eos=True)


async def _generate_one(engine: Engine, prompt: int, sampling: Sampling, timeout_s: float) -> Output:
    salt, out = uuid.uuid4().hex, Output()  # the cache may be from earlier weights
    request = Request(salt, _PROMPTS[prompt], sampling, max_tokens=1, sample_seed=prompt, cache_salt=salt)
    async with asyncio.timeout(timeout_s):
        await engine.generate(request, out)
    return out


async def first_token(engine: Engine, prompt: int = 0, sampling: Sampling = _GREEDY) -> Output | None:
    try:
        out = await _generate_one(engine, prompt, sampling, TIMEOUT_S)
    except (RollyardError, TimeoutError):
        return None
    return out if out.tokens else None


async def answers(engine: Engine, timeout_s: float) -> bool | None:
    """Return whether the replica generates a token now."""
    try:
        return bool((await _generate_one(engine, 0, _GREEDY, timeout_s)).tokens)
    except Refused:
        return None
    except (RollyardError, TimeoutError):
        return False


async def follows_temperature(engine: Engine) -> bool | None:
    """Return whether logprobs include the temperature: near zero, the greedy token's logprob must move to 0."""
    for prompt in range(len(_PROMPTS)):
        plain, cold = await asyncio.gather(first_token(engine, prompt), first_token(engine, prompt, _NEAR_ZERO))
        if plain is None or cold is None:
            return None
        if plain.tokens == cold.tokens and plain.logprobs[0] < -0.05:
            return abs(cold.logprobs[0] - plain.logprobs[0]) >= 0.1 * abs(plain.logprobs[0])
    return None


async def fingerprint(engine: Engine) -> list[tuple[int, float]] | None:
    outs = await asyncio.gather(*(first_token(engine, prompt) for prompt in range(len(_PROMPTS))))
    return [(out.tokens[0], out.logprobs[0]) for out in outs if out] if all(outs) else None


def same_answers(one: list[tuple[int, float]], other: list[tuple[int, float]]) -> bool:
    """Compare two fingerprints. Half precision shifts a logprob a little and may swap two close tokens."""
    pairs = list(zip(one, other, strict=True))
    drift = np.mean([abs(a[1] - b[1]) for a, b in pairs])
    return bool(drift < 0.2) and any(a[0] == b[0] for a, b in pairs)


def model_keys(names: Iterable[str]) -> set[str]:
    """Normalise model names, so that `org/name`, a folder `name` and its snapshot in the hub's cache are equal."""
    keys = set()
    for name in names:
        cached = re.search(r"models--[^/]+?--([^/]+)/snapshots/", name)
        keys.add((cached[1] if cached else name.rstrip("/").rpartition("/")[2]).lower())
    return keys


def same_name(one: Info, other: Info) -> bool:
    return not (one.models and other.models) or bool(model_keys(one.models) & model_keys(other.models))
