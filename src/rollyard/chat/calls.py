"""Parsing of tool calls. Nothing here raises: a malformed call carries an error, which is shown to the model."""

import ast
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from rollyard.types import ToolCall

Format = Literal["auto", "hermes", "qwen3_xml", "llama", "mistral", "tags"]
MAX_CALLS = 64  # in one turn; any more are left as text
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
    """A parser for the tool calls in a turn's text. With the format "auto", the first format that matches is used."""

    format: Format = "auto"
    parameters: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # JSON schemas, by tool
    tags: Mapping[str, Tag] = dataclasses.field(default_factory=dict)
    opens_thinking: bool = False

    def parse(self, text: str, turn: int) -> tuple[str, list[ToolCall]]:
        """Return the text without its well-formed calls, and all calls. A call inside the thinking is ignored."""
        thinks = self.opens_thinking or text.lstrip().startswith("<think>")
        start = text.index("</think>") + len("</think>") if thinks and "</think>" in text else 0
        for find in _FINDERS[self.format]:
            calls: list[ToolCall] = []
            kept, done = [], 0
            for begin, end, call in find(self, text, start):
                calls.append(dataclasses.replace(call, id=call.id or f"c{turn % 10**5:05}{len(calls):03}"))
                if not call.error and self.format != "tags":
                    kept.append(text[done:begin])
                    done = end
                if len(calls) == MAX_CALLS:
                    break
            if calls:
                return ("".join(kept) + text[done:]).strip() if kept else text, calls
        return text, []


_Matches = Iterator[tuple[int, int, ToolCall]]  # each call, after its start and end in the text


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_decoder = json.JSONDecoder(strict=False, parse_constant=_reject_constant)  # models write raw line breaks in code


def _read_json(text: str, at: int) -> tuple[Any, int]:
    """Return the JSON value at `at` and its end. If there is none, return a ValueError and where it should start."""
    at = _skip_space(text, at)
    try:
        return _decoder.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        return ValueError(f"it is not valid JSON ({getattr(error, 'msg', error)})"), at


def _skip_space(text: str, at: int, also: str = "") -> int:
    while at < len(text) and (text[at].isspace() or text[at] in also):
        at += 1
    return at


def _call_end(text: str, at: int, closer: str, opener: str) -> int:
    """Return where a call ends: after its closing tag, or at the next call if it was never closed."""
    if (following := text.find(opener, at)) < 0:
        following = len(text)
    closed = text.find(closer, at, following)
    return following if closed < 0 else closed + len(closer)


def _malformed(reason: str) -> ToolCall:
    return ToolCall(name="", arguments={}, error=reason)


def _make_call(name: Any, arguments: Any, id: Any = "") -> ToolCall:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name.strip())):
        return _malformed("it does not name a tool")
    if isinstance(arguments, str):  # OpenAI's form
        arguments = _read_json(arguments, 0)[0] if arguments.strip() else {}
    id = id if isinstance(id, str) and re.fullmatch(r"[A-Za-z0-9]{9}", id) else ""  # as Mistral's templates demand
    error = None if isinstance(arguments, dict) else "its arguments must be a JSON object"
    try:
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError):
        error = str(arguments) if isinstance(arguments, ValueError) else "its arguments hold a value that JSON cannot"
    return ToolCall(name=name.strip(), arguments={} if error else arguments, id=id, error=error)


def _call_from_object(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        reason = str(value) if isinstance(value, ValueError) else "it must be an object with a name and arguments"
        return _malformed(reason)
    inner = value["function"] if isinstance(value.get("function"), dict) else value
    return _make_call(inner.get("name"), inner.get("arguments", inner.get("parameters", {})), value.get("id"))


def _find_hermes(parser: Parser, text: str, at: int) -> _Matches:
    """Find <tool_call> tags that hold JSON or Qwen3's XML."""
    while (begin := text.find("<tool_call>", at)) >= 0:
        at = begin + len("<tool_call>")
        if opened := _FUNCTION.match(text, at):
            call, at = _read_function(parser, text, opened)
        else:
            value, at = _read_json(text, at)
            call = _call_from_object(value)
        at = _call_end(text, at, "</tool_call>", "<tool_call>")
        yield begin, at, call


def _find_functions(parser: Parser, text: str, at: int) -> _Matches:
    """Find bare <function=NAME> tags that hold Qwen3's parameters or Llama's JSON."""
    while (begin := text.find("<function=", at)) >= 0 and (opened := _FUNCTION.match(text, begin)):
        call, at = _read_function(parser, text, opened)
        yield begin, at, call


def _read_function(parser: Parser, text: str, opened: re.Match[str]) -> tuple[ToolCall, int]:
    name, at = opened[1].strip(), _skip_space(text, opened.end())
    if not text.startswith(("<parameter=", "</function>"), at):
        value, at = _read_json(text, at)
        return _make_call(name, value), _call_end(text, at, "</function>", "<function=")
    end = _call_end(text, at, "</function>", "<function=")
    body, closed, _ = text[at:end].partition("</function>")
    if not closed:
        return _make_call(name, ValueError("it is not closed with </function>")), at
    schemas = parser.parameters.get(name, {})
    arguments = {key.strip(): _typed_value(value, schemas.get(key.strip())) for key, value in _PARAMETER.findall(body)}
    return _make_call(name, arguments), end


def _typed_value(text: str, schema: Any) -> Any:
    """Convert the text of an XML parameter to the type that the tool's schema gives it."""
    schema = schema if isinstance(schema, dict) else {}
    types = json.dumps([option.get("type", option.get("$ref")) for option in schema.get("anyOf") or [schema]])
    if text.strip() in ("null", "None") and '"null"' in types:
        return None
    if "string" in types or types == "[null]":
        return text
    value, end = _read_json(text, 0)
    if not isinstance(value, ValueError) and not text[end:].strip():
        return value
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def _find_mistral(parser: Parser, text: str, at: int) -> _Matches:
    """Find [TOOL_CALLS] followed by a list of objects or, in later models, by a name and its arguments."""
    while (begin := text.find("[TOOL_CALLS]", at)) >= 0:
        named = _MISTRAL.match(text, at := begin + len("[TOOL_CALLS]"))
        value, at = _read_json(text, named.end() if named else at)
        if named:
            yield begin, at, _make_call(named[1], value, named[2])
        else:
            items = value if isinstance(value, list) and value else [value]
            yield from ((begin, at, _call_from_object(item)) for item in items)


def _find_llama(parser: Parser, text: str, at: int) -> _Matches:
    """Find JSON objects or Python calls, after <|python_tag|> or as the whole turn."""
    tag = text.find("<|python_tag|>", at)
    begin = tag if tag >= 0 else at
    at = _skip_space(text, tag + len("<|python_tag|>") if tag >= 0 else at)
    # Without the tag, an answer in JSON must not be taken for a call.
    named = re.compile(r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]*)"(\s*,\s*"parameters")?').match(text, at)
    is_call = tag >= 0 or (named and (named[1] in parser.parameters or named[2]))
    if not text.startswith("{", at):
        yield from ((begin, len(text), call) for call in _read_pythonic(parser, text[at:], tag >= 0))
    while is_call and text.startswith("{", at):
        value, end = _read_json(text, at)
        at = _skip_space(text, end, ";,") if end > at else len(text)
        yield begin, at, _call_from_object(value)
        begin = at


def _read_pythonic(parser: Parser, text: str, tagged: bool) -> list[ToolCall]:
    head = re.match(rf"\[?\s*({_NAME})\(", text)
    if not (tagged or (head and text.startswith("[") and head[1] in parser.parameters)):
        return []
    try:
        body = ast.parse(text.strip(), mode="eval").body
        nodes: list[Any] = body.elts if isinstance(body, ast.List) else [body]
        if any(node.args for node in nodes):
            raise ValueError
        calls = []
        for node in nodes:
            arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
            calls.append(_make_call(ast.unparse(node.func).removesuffix(".call"), arguments))
        return calls
    except (ValueError, TypeError, AttributeError, SyntaxError, RecursionError, MemoryError):
        return [_malformed("it must be JSON, or a call whose arguments are named literals")]


def _find_tag(parser: Parser, text: str, at: int) -> _Matches:
    """Find the last closed tag. A turn stops at a closing tag, even inside its thinking, so it has one call at most."""
    closed = [(text.rfind(f"</{name}>"), name) for name in parser.tags]
    end, name = max(closed, default=(-1, ""))
    if end >= 0:
        tag, begin = parser.tags[name], text.rfind(f"<{name}>", 0, end)
        if begin < 0:
            yield end, end, ToolCall(name=tag.tool, arguments={}, error=f"it has </{name}> without <{name}>")
        else:
            arguments = {tag.parameter: text[begin + len(f"<{name}>") : end].strip()}
            yield begin, end, ToolCall(name=tag.tool, arguments=arguments)


# The syntaxes of each format, in the order in which they are tried.
_FINDERS: dict[Format, list[Callable[[Parser, str, int], _Matches]]] = {
    "auto": [_find_hermes, _find_mistral, _find_functions, _find_llama],
    "hermes": [_find_hermes],
    "qwen3_xml": [_find_hermes, _find_functions],
    "llama": [_find_functions, _find_llama],
    "mistral": [_find_mistral],
    "tags": [_find_tag],
}
