"""A model's chat template, treated as a black box.

Its behaviour is found by rendering short probe chats that hold sentinel words, so no model needs code of its own.
"""

import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rollyard.chat.messages import Content, as_parts, join_contents
from rollyard.errors import InputError, describe, require
from rollyard.types import Message, Schema, ToolCall

_TURN, _RESULT, _THOUGHT = "rollyardturn", "rollyardresult", "rollyardthought"  # the sentinels
_USER: Message = {"role": "user", "content": "?"}
_CALL = ToolCall(name="rollyardtool", arguments={}, id="rollyard0")
_SCHEMA = {
    "type": "function",
    "function": {"name": _CALL.name, "description": "?", "parameters": {"type": "object", "properties": {}}},
}
_TOOL_RESULT: Message = {"role": "tool", "name": _CALL.name, "tool_call_id": _CALL.id, "content": _RESULT}
_TOOL_PROMPT = (
    "You can use these tools:\n<tools>\n{}\n</tools>\nTo use one, write its name and arguments like this:\n"
    '<tool_call>\n{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}\n</tool_call>'
)


class Template:
    """A tokenizer's chat template. If it has no syntax for tools, they are written as text in the Hermes format."""

    def __init__(self, tokenizer: Any, special: frozenset[str]) -> None:
        self._tokenizer, self._special = tokenizer, special
        given = tokenizer.chat_template or ""
        self.source = "".join(given.values()) if isinstance(given, dict) else str(given)
        self._needs_parts = False  # the templates of some vision models take content only as a list of parts
        if _TURN not in self._try_render([_USER | {"content": _TURN}]):
            self._needs_parts = _TURN in self._try_render([_USER | {"content": as_parts(_TURN)}])

    def render(self, messages: list[Message], tools: list[Schema] | None = None, announce: bool = False) -> str:
        """Render the prompt for the model's next turn, or for continuing the last message if that is the model's.

        With `announce`, tools that the template would leave out are described in the first message.
        """
        if announce and tools and not self._renders_tools:
            messages = self._with_tool_prompt(messages, tools)
        try:
            return self._apply(self._with_tools_as_text(messages), tools)
        except Exception as error:
            raise InputError(f"the chat template refused these messages: {describe(error)}") from error

    def after_turn(
        self, ending: str | None, calls: Sequence[ToolCall], messages: list[Message], tools: list[Schema] | None
    ) -> str:
        """Render the text between a turn and the next. `ending` is the turn's last token, if that is an added token.

        A sentinel takes the place of the turn, so the cost does not depend on the length of the chat.
        """
        rest = None
        if calls and messages[0]["role"] == "tool" and (end_token := self._end_of_calls(ending)):
            results = self._with_tools_as_text(messages)
            text = self._try_render([_USER, _assistant_calls(calls), *results], tools)
            # Some templates take only one call for each turn.
            text = text or self._try_render([_USER, _assistant_calls(calls[:1]), *results], tools)
            rest = "".join(text.partition(_TURN)[2].partition(end_token)[1:])
        if not rest:
            _, sentinel, rest = self.render([_USER, _assistant(_TURN), *messages], tools).partition(_TURN)
            if not sentinel:
                raise InputError("the chat template leaves out earlier turns, so use episode.reset(messages)")
        # Llama closes a call with <|eom_id|>, in place of the <|eot_id|> that its template would write.
        closed = ending in self._special and ending in self.source and any(w in ending for w in ("eom", "eot", "end"))
        for already_sampled in (ending, self._end_of_turn if closed else None):
            if already_sampled and rest.lstrip().startswith(already_sampled):
                return rest.partition(already_sampled)[2]
        return rest

    def drops_thinking(self, messages: list[Message], tools: list[Schema] | None) -> tuple[bool, bool]:
        """Return whether appending these messages drops the thinking of the last turn, and that of earlier turns."""
        uses_tools = messages[0]["role"] == "tool"
        turn = _assistant_calls([_CALL]) if uses_tools else _assistant("")
        chat = [_USER]
        for age, following in (("earlier", [_TOOL_RESULT if uses_tools else _USER]), ("last", messages)):
            chat += [turn | {"content": f"<think>\n{_THOUGHT}{age}\n</think>\n\n{_TURN}"}, *following]
        text = self.render(chat, tools)
        return f"{_THOUGHT}last" not in text, f"{_THOUGHT}earlier" not in text

    @cached_property
    def opens_thinking(self) -> bool:
        """Whether the generation prompt ends in <think>, so that a turn starts inside its thinking."""
        return self._try_render([_USER]).rstrip().endswith("<think>")

    def _apply(self, messages: list[Message], tools: list[Schema] | None) -> str:
        continues = messages[-1]["role"] == "assistant"
        if self._needs_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        text: str = self._tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=not continues, continue_final_message=continues
        )
        return text

    def _try_render(self, messages: list[Message], tools: list[Schema] | None = None) -> str:
        try:
            return self._apply(messages, tools)
        except Exception:
            return ""

    def _with_tools_as_text(self, messages: list[Message]) -> list[Message]:
        """Turn tool calls and tool results into text, if the template would not render them."""
        if any(m.get("tool_calls") for m in messages) and _TURN not in self._tool_exchange:
            messages = [_calls_as_text(m) if m.get("tool_calls") else m for m in messages]
        if not any(m["role"] == "tool" for m in messages) or _RESULT in self._tool_exchange:
            return messages
        adapted: list[Message] = []
        for is_input, run in itertools.groupby(messages, lambda m: m["role"] in ("tool", "user")):
            adjacent = list(run)
            pieces = (_result_as_text(m["content"]) if m["role"] == "tool" else m["content"] for m in adjacent)
            adapted += [{"role": "user", "content": join_contents(pieces, "\n")}] if is_input else adjacent
        return adapted

    def _with_tool_prompt(self, messages: list[Message], tools: list[Schema]) -> list[Message]:
        text = _TOOL_PROMPT.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        first, *others = messages
        if first["role"] == "system":
            return [first | {"content": join_contents([first["content"], text], "\n\n")}, *others]
        if _TURN in self._try_render([{"role": "system", "content": _TURN}, _USER]):
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": join_contents([text, first["content"]], "\n\n")}, *others]

    def _end_of_calls(self, ending: str | None) -> str | None:
        """Return the token with which the template ends a turn of tool calls, if it is one of the two candidates."""
        between = self._tool_exchange.partition(_TURN)[2].partition(_RESULT)[0]
        return next((token for token in (ending, self._end_of_turn) if token and token in between), None)

    @cached_property
    def _tool_exchange(self) -> str:
        return self._try_render([_USER, _assistant_calls([_CALL]), _TOOL_RESULT], [_SCHEMA])

    @cached_property
    def _end_of_turn(self) -> str | None:
        """The special token with which the template ends a turn of plain text."""
        rest = self._try_render([_USER, _assistant(_TURN), _USER]).partition(_TURN)[2].lstrip()
        return max((token for token in self._special if rest.startswith(token)), key=len, default=None)

    @cached_property
    def _renders_tools(self) -> bool:
        return _CALL.name in self._try_render([_USER], [_SCHEMA])


def _result_as_text(content: Content) -> Content:
    return join_contents(["<tool_response>", content, "</tool_response>"], "\n")


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _assistant_calls(calls: Sequence[ToolCall]) -> Message:
    """Return a turn that makes these calls, with the sentinel as the last call's argument."""
    marked = [ToolCall(name=call.name, arguments={"x": ""}, id=call.id) for call in calls]
    marked[-1].arguments["x"] = _TURN
    return _assistant("") | {"tool_calls": [call.to_dict() for call in marked]}


def _calls_as_text(message: Message) -> Message:
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"])
    pieces = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": join_contents(filter(None, pieces), "\n")}


def read_template(path: Path) -> str:
    rendering = require("transformers.utils.chat_template_utils", "A chat template", "chat")
    try:
        template = path.read_text("utf-8-sig")
        rendering.render_jinja_template([], chat_template=template)
    except Exception as error:
        raise InputError(f"{path} is not a usable chat template: {describe(error)}") from error
    if "messages" not in template:
        raise InputError(f"{path} is not a chat template: it never uses `messages`")
    return template
