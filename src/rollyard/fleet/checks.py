"""Whether replicas can be trusted as one pool. `doctor` and the start of a run make the same checks."""

import asyncio
from collections.abc import Sequence

from rollyard.engines import probes
from rollyard.engines.base import Engine, Finding, Info
from rollyard.fleet.replica import Replica
from rollyard.types import Sampling

Fingerprint = list[tuple[int, float]]
Started = tuple[Engine, Info]


def _label(info: Info) -> str:
    return info.models[0] if info.models else "a model with no name"


def mismatch(info: Info, reference: Info, reference_name: str) -> Finding | None:
    if not probes.same_name(info, reference):
        text = f"serves {_label(info)}, but {reference_name} serves {_label(reference)}; a pool needs one model"
        return Finding("error", text)
    if info.weights != reference.weights and None not in (info.weights, reference.weights):
        text = (
            f"has the weights {info.weights!r}, but {reference_name} has {reference.weights!r}; load the same on both"
        )
        return Finding("error", text)
    return None


def too_short(info: Info, context_tokens: int | None) -> Finding | None:
    """Samples that are under way may be as long as the pool's context."""
    if info.context_tokens and context_tokens and info.context_tokens < context_tokens:
        return Finding("error", f"has a context of {info.context_tokens} tokens, and the pool's is {context_tokens}")
    return None


async def check_models(pool: Sequence[Started], probe: bool) -> tuple[list[Finding | None], Fingerprint | None]:
    """Return how each replica differs from the first, and the first one's answers to the probes if it got any."""
    (first, reference), *others = pool
    found = [None, *(mismatch(info, reference, first.name) for _, info in others)]
    if probe and others and not any(found):
        prints = await asyncio.gather(*(probes.fingerprint(engine) for engine, _ in pool))
        known = [(index, answers) for index, answers in enumerate(prints) if answers]
        for index, answers in known[1:]:
            if not probes.same_answers(answers, known[0][1]):
                text = f"answers greedy probes differently from {pool[known[0][0]][0].name}, so their weights differ"
                found[index] = Finding("error", text)
        return found, known[0][1] if known else None
    return found, None


def lacks_partner(replica: Replica, pool: Sequence[Replica]) -> Finding | None:
    """A replica that has not answered yet may be the partner."""
    roles = {other.role for other in pool}
    if replica.role == "prefill" and roles == {"prefill"}:
        return Finding("error", "only computes prompts, and the pool has no replica that decodes")
    if replica.info and replica.info.needs_prefill and "prefill" not in roles and all(other.info for other in pool):
        return Finding("error", "only decodes, and the pool has no prefill replica")
    return None


def reshapes(sampling: Sampling) -> bool:
    """Whether the sampled distribution is not the model's plain one."""
    cuts = (sampling.top_p, sampling.top_k, sampling.min_p) != (1, 0, 0)
    penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) != (1, 0, 0)
    return sampling.temperature != 0 and (sampling.temperature != 1 or cuts or penalties)


def raw_logprobs(info: Info, temperature: float | None) -> Finding:
    """What it means, at this temperature, that a replica reports the model's plain logprobs."""
    if temperature in (0, 1):
        return Finding(
            "warning", f"its logprobs ignore temperature, top-p, top-k and penalties; {info.logprobs_remedy}"
        )
    which = f"of {temperature:g}" if temperature else "and are right only at 1"
    return Finding("error", f"its logprobs ignore the temperature {which}; {info.logprobs_remedy}")
