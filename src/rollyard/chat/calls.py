"""Tool calls in a turn's text. Nothing here raises: a call that cannot be read carries the reason, for the model."""

import ast
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from rollyard.types import ToolCall

Format = Literal["auto", "hermes", "qwen3_xml", "llama", "mistral", "tags"]
MOST_CALLS = 64  # in one turn; any more are left as text
_NAME = r"[\w.\-]+"
_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>")
_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)(?:\n?</parameter>|\n?(?=<parameter=)|\Z)", re.DOTALL)
_MISTRAL = re.compile(rf"\s*({_NAME})(?:\[CALL_ID\](\w+))?(?:\[ARGS\])?")


class Tag(NamedTuple):
    """`<search>text</search>` calls a tool with one argument, and is answered inside `result`."""

    tool: str
    parameter: str
    result: str


@dataclasses.dataclass(frozen=True, slots=True)
class Parser:
    format: Format = "auto"
    parameters: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # by tool, their schemas
    tags: Mapping[str, Tag] = dataclasses.field(default_factory=dict)
    opens_thinking: bool = False

    def parse(self, text: str, turn: int) -> tuple[str, list[ToolCall]]:
        """The text less its well-formed calls, and all calls. One that is only mused on while thinking is none."""
        thinks = self.opens_thinking or text.lstrip().startswith("<think>")
        start = text.index("</think>") + len("</think>") if thinks and "</think>" in text else 0
        readers = _READERS.values() if self.format == "auto" else [_READERS.get(self.format, _tagged)]
        for reader in readers:
            kept, calls, done = [], [], 0  # type: list[str], list[ToolCall], int
            for begin, end, call in reader(self, text, start):
                calls.append(dataclasses.replace(call, id=call.id or f"c{turn % 10**5:05}{len(calls):03}"))
                if not call.error and self.format != "tags":
                    kept.append(text[done:begin])
                    done = end
                if len(calls) == MOST_CALLS:
                    break
            if calls:
                return ("".join(kept) + text[done:]).strip() if kept else text, calls
        return text, []


Found = Iterator[tuple[int, int, ToolCall]]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_decoder = json.JSONDecoder(strict=False, parse_constant=_refuse)  # models write raw line breaks in code


def _json(text: str, at: int) -> tuple[Any, int]:
    """The value that starts there, and its end; or the error, and the same place."""
    at = _skip(text, at)
    try:
        return _decoder.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        return ValueError(f"it is not valid JSON ({getattr(error, 'msg', error)})"), at


def _skip(text: str, at: int, also: str = "") -> int:
    while at < len(text) and (text[at].isspace() or text[at] in also):
        at += 1
    return at


def _past(text: str, at: int, closer: str, opener: str) -> int:
    """Where a call ends: after its closer, or at the next call if it was never closed."""
    following = text.find(opener, at) % (len(text) + 1)
    closed = text.find(closer, at, following)
    return following if closed < 0 else closed + len(closer)


def _call(name: Any, arguments: Any, id: Any = "") -> ToolCall:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name.strip())):
        return ToolCall("", {}, error="it does not name a tool")
    if isinstance(arguments, str):  # OpenAI's form
        arguments = _json(arguments, 0)[0] if arguments.strip() else {}
    fault = None if isinstance(arguments, dict) else "its arguments must be a JSON object"
    try:
        if not isinstance(arguments, ValueError):
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError):
        fault = "its arguments hold a value that JSON cannot"
    fault = str(arguments) if isinstance(arguments, ValueError) else fault
    id = id if isinstance(id, str) and re.fullmatch(r"[A-Za-z0-9]{9}", id) else ""  # as Mistral's templates demand
    return ToolCall(name.strip(), {} if fault else arguments, id, fault)


def _from_object(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        why = str(value) if isinstance(value, ValueError) else "it must be an object with a name and arguments"
        return ToolCall("", {}, error=why)
    inner = value["function"] if isinstance(value.get("function"), dict) else value
    return _call(inner.get("name"), inner.get("arguments", inner.get("parameters", {})), value.get("id"))


def _hermes(parser: Parser, text: str, at: int) -> Found:
    """JSON, or Qwen3's XML, in <tool_call>."""
    while (begin := text.find("<tool_call>", at)) >= 0:
        at = begin + len("<tool_call>")
        if opened := _FUNCTION.match(text, at):
            call, at = _function(parser, text, opened)
        else:
            value, at = _json(text, at)
            call = _from_object(value)
        at = _past(text, at, "</tool_call>", "<tool_call>")
        yield begin, at, call


def _functions(parser: Parser, text: str, at: int) -> Found:
    """<function=NAME> alone, around Qwen3's parameters or Llama's JSON."""
    while (begin := text.find("<function=", at)) >= 0 and (opened := _FUNCTION.match(text, begin)):
        call, at = _function(parser, text, opened)
        yield begin, at, call


def _function(parser: Parser, text: str, opened: re.Match[str]) -> tuple[ToolCall, int]:
    name, at = opened[1].strip(), _skip(text, opened.end())
    if not text.startswith(("<parameter=", "</function>"), at):
        value, at = _json(text, at)
        return _call(name, value), _past(text, at, "</function>", "<function=")
    end = _past(text, at, "</function>", "<function=")
    body, closed, _ = text[at:end].partition("</function>")
    if not closed:
        return _call(name, ValueError("it is not closed with </function>")), at
    schemas = parser.parameters.get(name, {})
    return _call(name, {k.strip(): _typed(v, schemas.get(k.strip())) for k, v in _PARAMETER.findall(body)}), end


def _typed(text: str, schema: Any) -> Any:
    """XML has only text, so the tool's schema says what a value is."""
    schema = schema if isinstance(schema, dict) else {}
    kinds = json.dumps([option.get("type", option.get("$ref")) for option in schema.get("anyOf") or [schema]])
    if text.strip() in ("null", "None") and '"null"' in kinds:
        return None
    if "string" in kinds or kinds == "[null]":
        return text
    value, end = _json(text, 0)
    if not isinstance(value, ValueError) and not text[end:].strip():
        return value
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def _mistral(parser: Parser, text: str, at: int) -> Found:
    """A list of objects after [TOOL_CALLS], or in later models a name and its arguments."""
    while (begin := text.find("[TOOL_CALLS]", at)) >= 0:
        named = _MISTRAL.match(text, at := begin + len("[TOOL_CALLS]"))
        value, at = _json(text, named.end() if named else at)
        if named:
            yield begin, at, _call(named[1], value, named[2])
        for item in () if named else value if isinstance(value, list) and value else [value]:
            yield begin, at, _from_object(item)


def _llama(parser: Parser, text: str, at: int) -> Found:
    """JSON objects or Python calls, after <|python_tag|> or as the whole turn."""
    tag = text.find("<|python_tag|>", at)
    begin, at = (tag, _skip(text, tag + len("<|python_tag|>"))) if tag >= 0 else (at, _skip(text, at))
    # Without the tag, an answer in JSON must not be taken for a call.
    named = re.compile(r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]*)"(\s*,\s*"parameters")?').match(text, at)
    meant = tag >= 0 or (named and (named[1] in parser.parameters or named[2]))
    if not text.startswith("{", at):
        yield from ((begin, len(text), call) for call in _pythonic(parser, text[at:], tag >= 0))
    while meant and text.startswith("{", at):
        value, end = _json(text, at)
        at = _skip(text, end, ";,") if end > at else len(text)
        yield begin, at, _from_object(value)
        begin = at


def _pythonic(parser: Parser, text: str, tagged: bool) -> list[ToolCall]:
    head = re.match(rf"\[?\s*({_NAME})\(", text)
    if not (tagged or (head and text.startswith("[") and head[1] in parser.parameters)):
        return []
    try:
        body = ast.parse(text.strip(), mode="eval").body
        nodes: list[Any] = body.elts if isinstance(body, ast.List) else [body]
        if any(node.args for node in nodes):
            raise ValueError
        return [
            _call(ast.unparse(n.func).removesuffix(".call"), {k.arg: ast.literal_eval(k.value) for k in n.keywords})
            for n in nodes
        ]
    except (ValueError, TypeError, AttributeError, SyntaxError, RecursionError, MemoryError):
        return [ToolCall("", {}, error="it must be JSON, or a call whose arguments are named literals")]


def _llama_or_function(parser: Parser, text: str, at: int) -> Found:
    yield from list(_functions(parser, text, at)) or _llama(parser, text, at)


def _tagged(parser: Parser, text: str, at: int) -> Found:
    """The turn stops at the closing tag, even in mid-thought, so there is at most one call, and it is the last."""
    closed = [(text.rfind(f"</{name}>"), name) for name in parser.tags]
    end, name = max(closed, default=(-1, ""))
    if end >= 0:
        tag, begin = parser.tags[name], text.rfind(f"<{name}>", 0, end)
        if begin < 0:
            yield end, end, ToolCall(tag.tool, {}, error=f"it has </{name}> without <{name}>")
        else:
            yield begin, end, ToolCall(tag.tool, {tag.parameter: text[begin + len(name) + 2 : end].strip()})


def _xml(parser: Parser, text: str, at: int) -> Found:
    yield from list(_hermes(parser, text, at)) or _functions(parser, text, at)


_READERS: dict[str, Callable[[Parser, str, int], Found]] = {
    "hermes": _hermes,
    "mistral": _mistral,
    "llama": _llama_or_function,
    "qwen3_xml": _xml,
}
