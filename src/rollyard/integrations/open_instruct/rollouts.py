"""Runs one of open-instruct's `PromptRequest`s. Its tools and environments are actors that come from pools."""

import asyncio
import contextlib
import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from rollyard.episode import Episode
from rollyard.errors import InputError, RollyardError, describe, require
from rollyard.types import Sampling
from rollyard.yard.async_yard import AsyncYard


@dataclass(slots=True)
class _EnvActor:
    actor: Any
    role: str


@dataclass(slots=True)
class Environments:
    pools: dict[str, Any]
    parser: Any
    tokenizer: Any
    turn_tokens: int | None
    timeout_s: float

    async def run_episode(self, episode: Episode, request: Any, state: Any) -> None:
        """Run one episode, and fill in `state`, which is open-instruct's `RolloutState`."""
        entries = request.env_config.env_configs
        if unknown := entries.keys() - self.pools.keys():
            raise InputError(f"its env_config names {min(unknown)}, which has no pool")
        wanted = self.pools.keys() if request.active_tools is None else self.pools.keys() & set(request.active_tools)
        targets: dict[str, _EnvActor] = {}
        metrics: dict[str, Any] = {}
        try:
            async with contextlib.AsyncExitStack() as stack:
                # The actors are acquired in one order, so that two samples cannot block each other.
                for name, pool in sorted(self.pools.items()):
                    stack.callback(pool.release.remote, actor := await pool.acquire.remote())
                    stack.push_async_callback(_collect_metrics, metrics, name, actor)
                    _, offered = await actor.reset.remote(**entries[name].kwargs if name in entries else {})
                    own = [tool["function"]["name"] for tool in offered or ()]
                    own += [name] * (name in wanted or (name in entries and entries[name].is_text_env))
                    if duplicates := [each for each in own if each in targets]:
                        raise InputError(f"two of its environments have a tool called {duplicates[0]}")
                    targets |= dict.fromkeys(own, _EnvActor(actor, await actor.get_response_role.remote()))
                text_envs = [name for name, entry in entries.items() if entry.is_text_env]
                await self._run_steps(episode, state, targets, text_envs, request.env_config.max_steps)
        finally:
            if len(metrics) == 1:
                state.info |= {"env_name": next(iter(metrics)), **next(iter(metrics.values()))}
            elif metrics:
                state.info["env_metrics"] = metrics

    async def _run_steps(
        self, episode: Episode, state: Any, targets: dict[str, _EnvActor], text_envs: list[str], max_steps: int
    ) -> None:
        while state.step_count < max_steps and not state.done:
            turn = await episode.generate(**{"max_tokens": self.turn_tokens} if self.turn_tokens else {})
            text = self.tokenizer.decode(turn.token_ids, skip_special_tokens=False)
            text = text.removesuffix(self.tokenizer.eos_token or "")
            calls = [(call.name, call.args) for call in self.parser.get_tool_calls(text) if call.name in targets]
            calls += [(name, {"text": text}) for name in text_envs]
            if not calls:
                return
            for name, arguments in calls:
                if state.step_count < max_steps and not state.done:
                    observation = await self._step(targets[name].actor, name, arguments, state)
                    formatted = self.parser.format_tool_outputs([observation], role=targets[name].role)
                    episode.append_tokens(self.tokenizer.encode(formatted, add_special_tokens=False))

    async def _step(self, actor: Any, name: str, arguments: dict[str, Any], state: Any) -> str:
        """As in open-instruct, the model is told of any fault, and the step's reward is then 0."""
        base = require("open_instruct.environments.base", "open-instruct's tools")
        state.step_count += 1
        try:
            call = base.EnvCall(id=str(state.step_count), name=name, args=arguments)
            result = await asyncio.wait_for(actor.step.remote(call), self.timeout_s)
            observation, reward, metadata = result.result, result.reward, result.metadata or {}
            state.tool_output, state.done = state.tool_output + observation, bool(result.done)
        except TimeoutError:
            observation, reward = f"{name} gave no answer in {self.timeout_s:g} s", 0.0
            metadata = {"error": observation, "timeout": True, "runtime": self.timeout_s}
        except Exception as error:
            observation, reward = f"{name} failed with {describe(error)}", 0.0
            metadata = {"error": observation}
        error_text, timed_out = metadata.get("error") or "", bool(metadata.get("timeout"))
        seconds = metadata.get("runtime", 0.0)
        state.rewards.append(reward)
        state.tool_error, state.timeout = state.tool_error + error_text, state.timeout or timed_out
        state.tool_runtime += seconds
        state.tool_call_stats.append(base.ToolCallStats(name, not (error_text or timed_out), seconds))
        return observation  # type: ignore[no-any-return]


async def _collect_metrics(metrics: dict[str, Any], name: str, actor: Any) -> None:
    metrics[name] = await actor.get_metrics.remote()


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
