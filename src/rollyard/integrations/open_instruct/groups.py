"""Generates the `GenerationResult` for one of open-instruct's `PromptRequest`s."""

import dataclasses
import time
from typing import Any

from rollyard.episode import Episode
from rollyard.errors import InputError, RollyardError, require
from rollyard.integrations.open_instruct.environments import Environments
from rollyard.types import Sampling
from rollyard.yard.async_yard import AsyncYard


async def generate_group(yard: AsyncYard, request: Any, environments: Environments | None, mask_tools: bool) -> Any:
    """Raise if a sample fails, because open-instruct's results have no place for an error."""
    types = require("open_instruct.data_types", "This actor")
    config, began = request.generation_config, time.perf_counter()
    if getattr(config, "min_tokens", 0):
        raise InputError("rollyard has no min_tokens: set it to 0")
    fields = {name: getattr(config, name) for name in ("max_tokens", "temperature", "top_p", "seed")}
    states = []
    if environments:
        base = require("open_instruct.environments.base", "open-instruct's tools")
        states = [base.RolloutState() for _ in range(config.n)]

    async def run_episode(episode: Episode) -> None:
        assert environments
        await environments.run_episode(episode, request, states[episode.sample])

    sampling, row = Sampling(**fields, stop=config.stop or ()), {"prompt_token_ids": request.prompt}
    batch = await yard.generate([row], n=config.n, sampling=sampling, agent=run_episode if environments else None)
    if error := next((sample.error for sample in batch if sample.error), None):
        raise RollyardError(f"the prompt {request.prompt_id} failed: {error.removeprefix('row 0: ')}")
    segments = [sample.segments[0] for sample in batch]

    def each(name: str, otherwise: Any) -> list[Any]:
        return [getattr(state, name) for state in states] or [otherwise] * config.n

    info = types.RequestInfo(
        num_calls=each("step_count", 0),
        timeouts=each("timeout", False),
        tool_errors=each("tool_error", ""),
        tool_outputs=each("tool_output", ""),
        tool_runtimes=each("tool_runtime", 0.0),
        tool_calleds=[steps > 0 for steps in each("step_count", 0)],
        tool_call_stats=[state.tool_call_stats for state in states] or [[] for _ in segments],
        rollout_states=list(map(dataclasses.asdict, states)) or [{} for _ in segments],
    )
    sizes = len(request.prompt), sum(len(segment.response_ids) for segment in segments)
    return types.GenerationResult(
        responses=[segment.response_ids.tolist() for segment in segments],
        finish_reasons=["length" if sample.finish_reason == "length" else "stop" for sample in batch],
        masks=[(segment.response_mask | (not mask_tools)).tolist() for segment in segments],
        request_info=info,
        index=request.index,
        prompt_id=request.prompt_id,
        token_statistics=types.TokenStatistics(*sizes, time.perf_counter() - began),
        start_time=began,
        logprobs=[segment.logprobs.tolist() for segment in segments],
    )
