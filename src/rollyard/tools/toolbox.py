"""The tools of one call. Whatever happens in one becomes an outcome: text for the model, or a fault of the service."""

import copy
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rollyard.chat.calls import Tag
from rollyard.chat.images import to_png
from rollyard.errors import InputError, RollyardError, ServiceError, describe
from rollyard.process.limits import CallLimiter
from rollyard.process.usercode import in_thread
from rollyard.tools.base import Episode, Tool, ToolError, ToolResult
from rollyard.types import Event, Schema, ToolCall

# How the usual clients say that a service cannot be reached or has failed, by the names of their base classes.
_OUTAGES = {"ConnectionError", "TimeoutError", "gaierror", "URLError", "ClientConnectionError", "ClientPayloadError"}
_OUTAGES |= {"Timeout", "TransportError", "APIConnectionError", "RateLimitError", "InternalServerError"}


class ToolOutcome(NamedTuple):
    kind: Literal["ok", "error", "failed"]
    result: ToolResult  # its images are PNGs
    event: Event


def is_outage(error: BaseException) -> bool:
    holders = (error, getattr(error, "response", None))
    status = next((s for h in holders for n in ("status", "status_code") if (s := getattr(h, n, None))), None)
    if isinstance(status, int) and status >= 400:
        return status >= 500 or status in (401, 403, 408, 429)
    return isinstance(error, RollyardError) or any(kind.__name__ in _OUTAGES for kind in type(error).__mro__)


class Toolbox:
    def __init__(self, gates: dict[Tool, CallLimiter]) -> None:
        self._gates = gates
        self._tools: dict[str, Tool] = {}
        self.schemas: dict[str, Schema] = {}
        for tool in gates:
            for schema in tool.schemas:
                if (name := schema["function"]["name"]) in self._tools:
                    raise InputError(f"two tools are named {name!r}: give one another `name`")
                self._tools[name], self.schemas[name] = tool, schema

    def tags(self, offered: Sequence[str]) -> dict[str, Tag]:
        return {name: tag for tool in self._gates for name, tag in tool.tags().items() if tag.tool in offered}

    async def run(self, call: ToolCall, offered: Sequence[str], episode: Episode) -> ToolOutcome:
        queued = start = time.time()

        def began() -> None:
            nonlocal start
            start = time.time()

        kind: Literal["ok", "error", "failed"] = "ok"
        try:
            if call.error:
                raise ToolError(call.error)
            if call.name not in offered:
                raise ToolError(
                    f"there is no such tool; there {'are' if offered else 'is'} {', '.join(offered) or 'none'}"
                )
            tool, own = self._tools[call.name], dataclasses.replace(call, arguments=copy.deepcopy(call.arguments))
            result = await _checked(await self._gates[tool].run(lambda: tool.call(own, episode), began))
        except Exception as error:
            why = str(error) if isinstance(error, ToolError) else describe(error)
            kind = "failed" if not isinstance(error, ToolError) and is_outage(error) else "error"
            subject = f"the call of {call.name}" if call.name else "the tool call"
            result = ToolResult(
                f"the tool {call.name} failed: {why}" if kind == "failed" else f"Error in {subject}: {why}"
            )
        result = dataclasses.replace(result, text=result.text.encode(errors="replace").decode())
        return ToolOutcome(kind, result, Event("tool", call.name, queued, start, time.time(), 0, 0, None, kind))

    async def begin(self, offered: Sequence[str], episode: Episode, begun: dict[Tool, str]) -> None:
        """Each tool is in `begun` from the moment that it must be ended."""
        for name in offered:
            tool = self._tools[name]
            if tool not in begun and (type(tool).begin, type(tool).end) != (Tool.begin, Tool.end):

                async def work(tool: Tool = tool, name: str = name) -> None:
                    begun[tool] = name
                    await tool.begin(episode)

                try:
                    await self._gates[tool].run(work)
                except Exception as error:
                    raise ServiceError(f"the tool {name} failed to start: {describe(error)}") from error

    async def end(self, begun: dict[Tool, str], episode: Episode, complete: bool) -> dict[str, float]:
        """The rewards of those that give one."""
        endings = [self._gates[tool].start_surely(tool.end(episode, complete)) for tool in begun]
        rewards = {}
        for name, ending in zip(begun.values(), endings, strict=True):
            try:
                if (reward := await ending()) is not None:
                    rewards[name] = _reward(reward)
            except Exception as error:
                raise ServiceError(f"the tool {name} failed to end: {describe(error)}") from error
        return rewards


def _reward(value: object) -> float:
    try:
        if math.isfinite(number := float(value)):  # type: ignore[arg-type]
            return number
    except (TypeError, ValueError):
        pass
    raise ServiceError(f"its reward is {str(value)[:80]!r}, which is not a finite number")


async def _checked(result: ToolResult) -> ToolResult:
    if not (isinstance(result, ToolResult) and isinstance(result.text, str)):
        raise ServiceError(f"it must return a ToolResult with text, not {str(result)[:80]}")
    images = await in_thread(lambda: list(map(to_png, result.images))) if result.images else ()
    return dataclasses.replace(result, images=images, reward=None if result.reward is None else _reward(result.reward))
