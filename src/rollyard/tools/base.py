"""This module defines the interface of a tool, and the form of its schemas."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollyard.chat.calls import Tag
from rollyard.errors import InputError, check_positive
from rollyard.types import Schema, ToolCall

# A `rollyard.Episode`. That class is in a higher layer, so it cannot be imported here.
Episode = Any


class ToolError(Exception):
    """A tool raises this for a wrong call. The model sees the message, and the episode continues."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A tool call returns this. The model sees the text and the images."""

    text: str = ""
    images: Sequence[Any] = ()  # PIL images, bytes or paths
    reward: float | None = None  # this step's reward, which is recorded but not added to the sample's
    info: dict[str, Any] | None = None
    cut: bool = False  # whether the tool truncated its output


class Tool(ABC):
    """A tool offers the model one or more functions, which share one set of limits.

    A `ServiceError`, a connection error or a missed deadline fails the sample. The model sees any other exception.
    """

    def __init__(
        self, schemas: Sequence[Schema], *, concurrency: int = 256, rate: float | None = None, timeout_s: float = 60.0
    ) -> None:
        """At most `rate` calls start in a second. `timeout_s` counts from a call's start, not from when it queued."""
        check_positive("concurrency", concurrency, whole=True)
        check_positive("rate", 1 if rate is None else rate)
        check_positive("timeout_s", timeout_s)
        self.schemas = [full_schema(schema) for schema in schemas]
        self.concurrency, self.rate, self.timeout_s = concurrency, rate, timeout_s

    async def open(self) -> None:  # noqa: B027
        """Set the tool up, once, before its first call. This may set `schemas`."""

    async def begin(self, episode: Episode) -> None:  # noqa: B027
        """Prepare for an episode that is offered this tool, before its first turn."""

    @abstractmethod
    async def call(self, call: ToolCall, episode: Episode) -> ToolResult: ...

    async def end(self, episode: Episode, complete: bool) -> float | None:
        """Clean up after each `begin`, even if it or the episode failed. This may return a reward for the episode."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Release what `open` acquired. This is called even if `open` failed."""

    def tags(self) -> dict[str, Tag]:
        """Return the tags for `tool_format="tags"`. A function of one argument is called as <name>argument</name>."""
        tags = {}
        for function in (schema["function"] for schema in self.schemas):
            parameters = function.get("parameters") or {}
            if len(required := parameters.get("required") or list(parameters.get("properties") or ())) == 1:
                tags[function["name"]] = Tag(function["name"], required[0], "result")
        return tags


def full_schema(schema: Any) -> Schema:
    """Check a schema, and return it in OpenAI's form. It may be given in that form, or as only its `function`."""
    function = schema.get("function", schema) if isinstance(schema, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise InputError(f"a tool's schema needs a `function` with a `name`, and this is {str(schema)[:120]}")
    parameters = function.get("parameters") or {}
    if not (isinstance(parameters, dict) and isinstance(parameters.get("properties") or {}, dict)):
        raise InputError(f"the `parameters` of the tool {function['name']} must be a JSON schema with `properties`")
    return {"type": "function", "function": function}


def one_string_schema(name: str, description: str, parameter: str, parameter_description: str) -> Schema:
    """Return the schema of a function that takes one string."""
    parameters = {"type": "object", "properties": {parameter: {"type": "string", "description": parameter_description}}}
    return {"name": name, "description": description, "parameters": parameters | {"required": [parameter]}}
