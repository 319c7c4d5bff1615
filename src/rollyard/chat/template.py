"""A chat template as a black box. What it does is found by rendering short chats, so no model needs code of its own."""

import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rollyard.chat.messages import Content, as_parts, join_contents
from rollyard.errors import InputError, SetupError, describe, require
from rollyard.types import Message, Schema, ToolCall

_TURN, _RESULT, _THOUGHT = "rollyardturn", "rollyardresult", "rollyardthought"
_ASK: Message = {"role": "user", "content": "?"}
_CALL = ToolCall("rollyardtool", {}, "rollyard0")
_SCHEMA = {
    "type": "function",
    "function": {"name": _CALL.name, "description": "?", "parameters": {"type": "object", "properties": {}}},
}
_ANSWER: Message = {"role": "tool", "name": _CALL.name, "tool_call_id": _CALL.id, "content": _RESULT}
_ANNOUNCEMENT = (
    "You can use these tools:\n<tools>\n{}\n</tools>\nTo use one, write its name and arguments like this:\n"
    '<tool_call>\n{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}\n</tool_call>'
)


class Template:
    def __init__(self, tokenizer: Any, special: frozenset[str]) -> None:
        self._tokenizer, self._special = tokenizer, special
        given = tokenizer.chat_template or ""
        self.source = "".join(given.values()) if isinstance(given, dict) else str(given)
        self._closers: dict[str | None, str | None] = {}

    def render(self, messages: list[Message], tools: list[Schema] | None = None, announce: bool = False) -> str:
        """The text after which the model answers, or goes on with the last message if that is its own.

        With `announce`, tools that the template would leave out are described in the first message.
        """
        if announce and tools and not self._shows_tools:
            messages = self._announced(messages, tools)
        try:
            return self._apply(self._adapted(messages), tools)
        except Exception as error:
            raise InputError(f"the chat template refused these messages: {describe(error)}") from error

    def after_turn(
        self, ending: str | None, calls: Sequence[ToolCall], messages: list[Message], tools: list[Schema] | None
    ) -> str:
        """What goes between a turn and the next. `ending` is the turn's last token, if that is an added one.

        The turn is stood in for by a mark, so the cost does not depend on the chat so far.
        """
        rest = None
        if calls and messages[0]["role"] == "tool" and (closer := self._closer(ending)):
            # Some templates take only one call for each turn.
            text = self._try([_ASK, _calling(calls), *self._adapted(messages)], tools)
            text = text or self._try([_ASK, _calling(calls[:1]), *self._adapted(messages)], tools)
            rest = "".join(text.partition(_TURN)[2].partition(closer)[1:])
        if not rest:
            _, mark, rest = self.render([_ASK, _saying(_TURN), *messages], tools).partition(_TURN)
            if not mark:
                raise InputError("the chat template leaves out earlier turns, so use episode.reset(messages)")
        # Llama closes a call with <|eom_id|>, in place of the <|eot_id|> that its template would write.
        instead = ending in self._special and ending in self.source and any(w in ending for w in ("eom", "eot", "end"))
        for closed in (ending, self._closing if instead else None):
            if closed and rest.lstrip().startswith(closed):
                return rest.partition(closed)[2]
        return rest

    def drops_thinking(self, messages: list[Message], tools: list[Schema] | None) -> tuple[bool, bool]:
        """Whether these messages make it leave out the thinking of the last turn, and that of the turns before."""
        called = messages[0]["role"] == "tool"
        chat = [_ASK]
        for age, following in (("earlier", [_ANSWER if called else _ASK]), ("last", messages)):
            content = f"<think>\n{_THOUGHT}{age}\n</think>\n\n{_TURN}"
            chat += [(_calling([_CALL]) if called else _saying("")) | {"content": content}, *following]
        text = self.render(chat, tools)
        return f"{_THOUGHT}last" not in text, f"{_THOUGHT}earlier" not in text

    @cached_property
    def opens_thinking(self) -> bool:
        return self._try([_ASK]).rstrip().endswith("<think>")

    def _apply(self, messages: list[Message], tools: list[Schema] | None) -> str:
        ends_open = messages[-1]["role"] == "assistant"
        return str(
            self._tokenizer.apply_chat_template(
                [m | {"content": as_parts(m["content"])} for m in messages] if self._wants_parts else messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not ends_open,
                continue_final_message=ends_open,
            )
        )

    def _try(self, messages: list[Message], tools: list[Schema] | None = None) -> str:
        try:
            return self._apply(messages, tools)
        except Exception:
            return ""

    def _adapted(self, messages: list[Message]) -> list[Message]:
        """For a template that knows no calls or no results, they become text in Hermes's form."""
        if any(m.get("tool_calls") for m in messages) and _TURN not in self._round:
            messages = [_spelled_out(m) if m.get("tool_calls") else m for m in messages]
        if not any(m["role"] == "tool" for m in messages) or _RESULT in self._round:
            return messages
        adapted: list[Message] = []
        for asked, run in itertools.groupby(messages, lambda m: m["role"] in ("tool", "user")):
            alike = list(run)
            pieces = (_response(m["content"]) if m["role"] == "tool" else m["content"] for m in alike)
            adapted += [{"role": "user", "content": join_contents(pieces, "\n")}] if asked else alike
        return adapted

    def _announced(self, messages: list[Message], tools: list[Schema]) -> list[Message]:
        text = _ANNOUNCEMENT.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        first, *others = messages
        if first["role"] == "system":
            return [first | {"content": join_contents([first["content"], text], "\n\n")}, *others]
        if _TURN in self._try([{"role": "system", "content": _TURN}, _ASK]):
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": join_contents([text, first["content"]], "\n\n")}, *others]

    def _closer(self, ending: str | None) -> str | None:
        """The token with which the template ends a turn of calls, if it is one that we know."""
        if ending not in self._closers:
            between = self._round.partition(_TURN)[2].partition(_RESULT)[0]
            self._closers[ending] = next((t for t in (ending, self._closing) if t and t in between), None)
        return self._closers[ending]

    @cached_property
    def _round(self) -> str:
        return self._try([_ASK, _calling([_CALL]), _ANSWER], [_SCHEMA])

    @cached_property
    def _closing(self) -> str | None:
        """The special token that follows a turn of plain text."""
        rest = self._try([_ASK, _saying(_TURN), _ASK]).partition(_TURN)[2].lstrip()
        return max((token for token in self._special if rest.startswith(token)), key=len, default=None)

    @cached_property
    def _shows_tools(self) -> bool:
        return _CALL.name in self._try([_ASK], [_SCHEMA])

    @cached_property
    def _wants_parts(self) -> bool:
        """Some vision models' templates read only lists of parts."""

        def shows(content: Any) -> bool:
            try:
                chat = [{"role": "user", "content": content}]
                return _TURN in self._tokenizer.apply_chat_template(chat, tokenize=False)
            except Exception:
                return False

        return not shows(_TURN) and shows(as_parts(_TURN))


def _response(content: Content) -> Content:
    return join_contents(["<tool_response>", content, "</tool_response>"], "\n")


def _saying(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _calling(calls: Sequence[ToolCall]) -> Message:
    """A turn whose very last argument is the mark."""
    marked = [ToolCall(c.name, {"x": _TURN if i == len(calls) else ""}, c.id) for i, c in enumerate(calls, 1)]
    return _saying("") | {"tool_calls": [call.to_dict() for call in marked]}


def _spelled_out(message: Message) -> Message:
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"])
    pieces = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": join_contents(filter(None, pieces), "\n")}


def read_template(path: Path) -> str:
    try:
        template = path.read_text("utf-8-sig")
        require("transformers.utils.chat_template_utils", "A chat template", "chat").render_jinja_template(
            [], chat_template=template
        )
    except SetupError:
        raise
    except Exception as error:
        raise InputError(f"{path} is not a usable chat template: {describe(error)}") from error
    if "messages" not in template:
        raise InputError(f"{path} is not a chat template: it never uses `messages`")
    return template
