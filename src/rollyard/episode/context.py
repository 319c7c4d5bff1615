"""What all episodes of one call share."""

import asyncio
import itertools
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rollyard.chat import Chat
from rollyard.chat.calls import Format, Parser
from rollyard.errors import InputError
from rollyard.fleet import Fleet
from rollyard.fleet.interface import FleetClient
from rollyard.process.limits import check_positive
from rollyard.tools.toolbox import Toolbox
from rollyard.types import Prompt, Schema

_starting_server = threading.Lock()
Thinking = Literal["keep", "template"]
episode_ids = itertools.count(secrets.randbits(30) << 32)  # several processes may share a fleet


@dataclass(frozen=True, slots=True)
class EpisodeOptions:
    max_turns: int | None = None
    max_tool_tokens: int | None = None
    tool_format: Format = "auto"
    thinking: Thinking = "keep"

    def __post_init__(self) -> None:
        for name in ("max_turns", "max_tool_tokens"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name), whole=True)
        for name, choices in (("tool_format", get_args(Format)), ("thinking", get_args(Thinking))):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")


@dataclass(slots=True)
class EpisodeContext:
    fleet: Fleet | FleetClient
    chat: Chat | None
    toolbox: Toolbox
    rules: EpisodeOptions
    make_harness_server: Callable[["EpisodeContext"], Any] | None = None
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    harness_server: Any = None  # the server behind `Episode.base_url`, once an agent has asked for that
    _parsers: dict[tuple[str, ...], Parser] = field(default_factory=dict)

    def harness(self) -> Any:
        """Return the server behind `Episode.base_url`, and start it if need be. Any thread may call this."""
        assert self.make_harness_server
        with _starting_server:
            self.harness_server = self.harness_server or self.make_harness_server(self)
        return self.harness_server

    def parser(self, prompt: Prompt) -> Parser:
        """For the tools that this row is offered, or whose schemas it brings for its own agent."""
        if parser := self._parsers.get(prompt.offered):
            return parser
        parser = self.parser_of(prompt.tools, prompt.offered)
        if prompt.offered:
            self._parsers[prompt.offered] = parser
        return parser

    def parser_of(self, tools: list[Schema] | None, offered: tuple[str, ...] = ()) -> Parser:
        functions = [schema.get("function", schema) for schema in tools or ()]
        return Parser(
            self.rules.tool_format,
            {f.get("name"): (f.get("parameters") or {}).get("properties") or {} for f in functions},
            self.toolbox.tags(offered) if self.rules.tool_format == "tags" else {},
            bool(self.chat and self.chat.template.opens_thinking),
        )
