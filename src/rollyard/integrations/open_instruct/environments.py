"""open-instruct's tools and environments as an agent. Each is an actor that a sample borrows from a pool."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from rollyard.episode import Episode
from rollyard.errors import InputError, describe, require


@dataclass(slots=True)
class _Borrowed:
    actor: Any
    role: str


@dataclass(slots=True)
class Environments:
    pools: dict[str, Any]
    parser: Any
    tokenizer: Any
    turn_tokens: int | None
    timeout_s: float

    async def play(self, episode: Episode, request: Any, state: Any) -> None:
        """It fills in `state`, open-instruct's `RolloutState`."""
        entries = request.env_config.env_configs
        if unknown := entries.keys() - self.pools.keys():
            raise InputError(f"its env_config names {min(unknown)}, which has no pool")
        wanted = self.pools.keys() if request.active_tools is None else self.pools.keys() & set(request.active_tools)
        targets: dict[str, _Borrowed] = {}
        metrics: dict[str, Any] = {}
        try:
            async with contextlib.AsyncExitStack() as stack:
                for name, pool in sorted(
                    self.pools.items()
                ):  # in one order, so that two samples cannot block each other
                    stack.callback(pool.release.remote, actor := await pool.acquire.remote())
                    stack.push_async_callback(_collect, metrics, name, actor)
                    _, offered = await actor.reset.remote(**entries[name].kwargs if name in entries else {})
                    own = [tool["function"]["name"] for tool in offered or ()]
                    own += [name] * (name in wanted or (name in entries and entries[name].is_text_env))
                    if clash := [each for each in own if each in targets]:
                        raise InputError(f"two of its environments have a tool called {clash[0]}")
                    targets |= dict.fromkeys(own, _Borrowed(actor, await actor.get_response_role.remote()))
                listeners = [name for name, entry in entries.items() if entry.is_text_env]
                await self._converse(episode, state, targets, listeners, request.env_config.max_steps)
        finally:
            if len(metrics) == 1:
                state.info |= {"env_name": next(iter(metrics)), **next(iter(metrics.values()))}
            elif metrics:
                state.info["env_metrics"] = metrics

    async def _converse(
        self, episode: Episode, state: Any, targets: dict[str, _Borrowed], listeners: list[str], most_steps: int
    ) -> None:
        while state.step_count < most_steps and not state.done:
            turn = await episode.generate(**{"max_tokens": self.turn_tokens} if self.turn_tokens else {})
            text = self.tokenizer.decode(turn.token_ids, skip_special_tokens=False)
            text = text.removesuffix(self.tokenizer.eos_token or "")
            calls = [(call.name, call.args) for call in self.parser.get_tool_calls(text) if call.name in targets]
            calls += [(name, {"text": text}) for name in listeners]
            if not calls:
                return
            for name, arguments in calls:
                if state.step_count < most_steps and not state.done:
                    seen = await self._step(targets[name].actor, name, arguments, state)
                    shown = self.parser.format_tool_outputs([seen], role=targets[name].role)
                    episode.append_tokens(self.tokenizer.encode(shown, add_special_tokens=False))

    async def _step(self, actor: Any, name: str, arguments: dict[str, Any], state: Any) -> str:
        """As in open-instruct, the model is told of any fault, and the step's reward is then 0."""
        base = require("open_instruct.environments.base", "open-instruct's tools")
        state.step_count += 1
        try:
            call = base.EnvCall(id=str(state.step_count), name=name, args=arguments)
            result = await asyncio.wait_for(actor.step.remote(call), self.timeout_s)
            seen, reward, facts = result.result, result.reward, result.metadata or {}
            state.tool_output, state.done = state.tool_output + seen, bool(result.done)
        except TimeoutError:
            seen, reward = f"{name} gave no answer in {self.timeout_s:g} s", 0.0
            facts = {"error": seen, "timeout": True, "runtime": self.timeout_s}
        except Exception as error:
            seen, reward = f"{name} failed with {describe(error)}", 0.0
            facts = {"error": seen}
        error_text, late, seconds = facts.get("error") or "", bool(facts.get("timeout")), facts.get("runtime", 0.0)
        state.rewards.append(reward)
        state.tool_error, state.timeout = state.tool_error + error_text, state.timeout or late
        state.tool_runtime += seconds
        state.tool_call_stats.append(base.ToolCallStats(name, not (error_text or late), seconds))
        return seen  # type: ignore[no-any-return]


async def _collect(metrics: dict[str, Any], name: str, actor: Any) -> None:
    metrics[name] = await actor.get_metrics.remote()
