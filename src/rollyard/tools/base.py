"""The interface of every tool."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollyard.chat.calls import Tag
from rollyard.errors import InputError
from rollyard.process.limits import check_limits
from rollyard.types import Schema, ToolCall

# A `rollyard.Episode`. That class is in a higher layer, so it cannot be imported here.
Episode = Any


class ToolError(Exception):
    """The call was wrong. The model sees this message, and goes on."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str = ""
    images: Sequence[Any] = ()  # PIL images, bytes or paths
    reward: float | None = None  # for this step; it is recorded, and not added to the sample's
    info: dict[str, Any] | None = None
    cut: bool = False  # whether the tool has left out some of its output


class Tool(ABC):
    """One or more functions that the model can call, behind one set of limits.

    A `ServiceError`, a connection error or a missed deadline fails the sample. The model sees any other exception.
    """

    def __init__(
        self, schemas: Sequence[Schema], *, concurrency: int = 256, rate: float | None = None, timeout_s: float = 60.0
    ) -> None:
        """`rate` is the most calls that begin in a second. A call's `timeout_s` runs from when it begins."""
        check_limits(concurrency, rate, timeout_s)
        self.schemas = [full_schema(schema) for schema in schemas]
        self.concurrency, self.rate, self.timeout_s = concurrency, rate, timeout_s

    async def open(self) -> None:  # noqa: B027
        """Before the first call. It may set `schemas`."""

    async def begin(self, episode: Episode) -> None:  # noqa: B027
        """Before the first turn of each episode that is offered this tool."""

    @abstractmethod
    async def call(self, call: ToolCall, episode: Episode) -> ToolResult: ...

    async def end(self, episode: Episode, complete: bool) -> float | None:
        """After each `begin`, however that or the episode ended. It may give this tool's reward for the episode."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Free what `open` took, even if it failed."""

    def tags(self) -> dict[str, Tag]:
        """For the tag style: a function that needs one argument is called as <name>argument</name>."""
        found = {}
        for function in (schema["function"] for schema in self.schemas):
            parameters = function.get("parameters") or {}
            if len(needed := parameters.get("required") or list(parameters.get("properties") or ())) == 1:
                found[function["name"]] = Tag(function["name"], needed[0], "result")
        return found


def full_schema(schema: Any) -> Schema:
    """OpenAI's form, from that or from only its `function`."""
    function = schema.get("function", schema) if isinstance(schema, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise InputError(f"a tool's schema needs a `function` with a `name`, and this is {str(schema)[:120]}")
    parameters = function.get("parameters") or {}
    if not (isinstance(parameters, dict) and isinstance(parameters.get("properties") or {}, dict)):
        raise InputError(f"the `parameters` of the tool {function['name']} must be a JSON schema with `properties`")
    return {"type": "function", "function": function}


def schema_for(name: str, description: str, parameter: str, meaning: str) -> Schema:
    """Of a function that takes one string."""
    parameters = {"type": "object", "properties": {parameter: {"type": "string", "description": meaning}}}
    return {"name": name, "description": description, "parameters": parameters | {"required": [parameter]}}
