"""Tiny requests that find what a replica's own account cannot show. A probe that gets no answer means "unknown"."""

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
_COLD = Sampling(temperature=0.02, ignore_eos=True)


async def _ask(engine: Engine, prompt: int, sampling: Sampling, timeout_s: float) -> Output:
    out = Output()
    async with asyncio.timeout(timeout_s):
        name = uuid.uuid4().hex  # also its salt, as a cache may be from earlier weights
        await engine.generate(Request(name, _PROMPTS[prompt], sampling, 1, prompt, cache_salt=name), out)
    return out


async def first_token(engine: Engine, prompt: int = 0, sampling: Sampling = _GREEDY) -> Output | None:
    try:
        out = await _ask(engine, prompt, sampling, TIMEOUT_S)
    except (RollyardError, TimeoutError):
        return None
    return out if out.tokens else None


async def answers(engine: Engine, timeout_s: float) -> bool | None:
    """Whether the replica makes a token now."""
    try:
        return bool((await _ask(engine, 0, _GREEDY, timeout_s)).tokens)
    except Refused:
        return None
    except (RollyardError, TimeoutError):
        return False


async def follows_temperature(engine: Engine) -> bool | None:
    """Greedy decoding reports the plain logprob. Near zero temperature, the same token's must be close to 0."""
    for prompt in range(len(_PROMPTS)):
        plain, cold = await asyncio.gather(first_token(engine, prompt), first_token(engine, prompt, _COLD))
        if plain is None or cold is None:
            return None
        if plain.tokens == cold.tokens and plain.logprobs[0] < -0.05:
            return abs(cold.logprobs[0] - plain.logprobs[0]) >= 0.1 * abs(plain.logprobs[0])
    return None


async def fingerprint(engine: Engine) -> list[tuple[int, float]] | None:
    outs = await asyncio.gather(*(first_token(engine, prompt) for prompt in range(len(_PROMPTS))))
    return [(out.tokens[0], out.logprobs[0]) for out in outs if out] if all(outs) else None


def same_answers(one: list[tuple[int, float]], other: list[tuple[int, float]]) -> bool:
    """Half precision moves a logprob by a few hundredths and may swap two close tokens; other weights do more."""
    pairs = list(zip(one, other, strict=True))
    drift = np.mean([abs(a[1] - b[1]) for a, b in pairs])
    return bool(drift < 0.2) and any(a[0] == b[0] for a, b in pairs)


def model_keys(names: Iterable[str]) -> set[str]:
    """`org/name`, a folder called `name` and its snapshot in the hub's cache are taken to be one model."""
    keys = set()
    for name in names:
        cached = re.search(r"models--[^/]+?--([^/]+)/snapshots/", name)
        keys.add((cached[1] if cached else name.rstrip("/").rpartition("/")[2]).lower())
    return keys


def same_name(one: Info, other: Info) -> bool:
    return not (one.models and other.models) or bool(model_keys(one.models) & model_keys(other.models))
