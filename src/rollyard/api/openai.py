"""OpenAI's chat completions and completions."""

import json
import secrets
import time
from typing import Annotated, Any, Literal

import msgspec

from rollyard.api.base import MOST_CHOICES, ApiError, ChatApi, event, function, given, warn_of_forcing, with_names
from rollyard.chat import Chat
from rollyard.chat.messages import Content, join_contents
from rollyard.episode.branch import ChatChoice, ChatRequest
from rollyard.errors import InputError
from rollyard.types import Message, as_tokens

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class _Url(msgspec.Struct):
    url: str


class _Part(msgspec.Struct):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: _Url | str = ""


class _Called(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(msgspec.Struct):
    function: _Called
    id: str = ""


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(msgspec.Struct):
    function: _Function


class _Options(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: _Options | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    logprobs: bool | int | None = None
    # These cannot be honoured.
    top_logprobs: int | None = None
    logit_bias: dict[str, float] | None = None
    response_format: dict[str, Any] | None = None
    functions: list[Any] | None = None
    echo: bool | None = None
    suffix: str | None = None


class _ChatBody(_Body):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None


class _TextBody(_Body):
    prompt: str | list[str | int | list[int]]


class _OpenAi(ChatApi):
    _prefix: str
    _kinds: tuple[str, str]  # of a whole answer, and of a chunk

    def _begin(self, body: _Body, chat: Chat, model: str) -> dict[str, Any]:
        """Returns the changes to the sampling."""
        unmet = [name for name in ("top_logprobs", "logit_bias", "functions", "echo", "suffix") if getattr(body, name)]
        if unmet := unmet + ["response_format"] * ((body.response_format or {}).get("type", "text") != "text"):
            raise InputError(f"{unmet[0]} is not supported: leave it out")
        self.n, self.streams, self._chat, self._body = body.n or 1, bool(body.stream), chat, body
        self._head = {
            "id": self._prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": body.model or model,
        }
        names = (
            "temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty ignore_eos seed stop"
        )
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        return given(max_tokens=most, **{name: getattr(body, name) for name in names.split()})

    @staticmethod
    def error(denied: ApiError) -> dict[str, Any]:
        kind = "server_error" if denied.status >= 500 else _KINDS.get(denied.status, "invalid_request_error")
        return {"error": {"message": str(denied), "type": kind, "param": None, "code": denied.code}}

    def _whole(self, choices: list[dict[str, Any]], answers: list[ChatChoice]) -> dict[str, Any]:
        return self._head | {"object": self._kinds[0], "choices": choices, "usage": self._usage(answers)}

    def _chunk(self, index: int, **choice: Any) -> bytes:
        choices = [{"index": index, "finish_reason": None, "logprobs": None} | choice]
        return event(self._head | {"object": self._kinds[1], "choices": choices})

    def _end(self, answers: list[ChatChoice]) -> bytes:
        wanted = self._body.stream_options and self._body.stream_options.include_usage
        usage = event(self._head | {"object": self._kinds[1], "choices": [], "usage": self._usage(answers)})
        return usage * bool(wanted) + b"data: [DONE]\n\n"

    def _usage(self, answers: list[ChatChoice]) -> dict[str, Any]:
        firsts, made = answers[:: self.n], sum(len(answer.tokens) for answer in answers)
        asked, cached = sum(a.prompt_tokens for a in firsts), sum(a.cached_tokens for a in firsts)
        counts = {"prompt_tokens": asked, "completion_tokens": made, "total_tokens": asked + made}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def _pieces(self, answer: ChatChoice) -> list[str]:
        return [self._chat.decode([token], special=True) for token in answer.tokens]


class ChatCompletions(_OpenAi):
    _prefix, _kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: bytes, chat: Chat, model: str) -> None:
        read = msgspec.json.decode(body, type=_ChatBody)
        if read.tool_choice not in (None, "auto", "none"):
            warn_of_forcing()
        tools = [function(*msgspec.structs.astuple(tool.function)) for tool in read.tools or ()]
        messages, changes = with_names(list(map(_message, read.messages))), self._begin(read, chat, model)
        self.asks = [ChatRequest(messages, tools=tools or None, may_call=read.tool_choice != "none", changes=changes)]

    def whole(self, answers: list[ChatChoice]) -> dict[str, Any]:
        choices = []
        for index, answer in enumerate(answers):
            message = {"role": "assistant", "content": answer.text or (None if answer.calls else ""), "refusal": None}
            choices.append({"index": index, "message": message | _calls(answer), **self._ending(answer)})
        return self._whole(choices, answers)

    def opening(self, prompt_tokens: int) -> bytes:
        return b"".join(self._chunk(index, delta={"role": "assistant", "content": ""}) for index in range(self.n))

    def piece(self, choice: int, text: str) -> bytes:
        return self._chunk(choice, delta={"content": text})

    def closing(self, answers: list[ChatChoice]) -> bytes:
        chunks = [
            self._chunk(index, delta=_calls(answer, True)) for index, answer in enumerate(answers) if answer.calls
        ]
        chunks += [self._chunk(index, delta={}, **self._ending(answer)) for index, answer in enumerate(answers)]
        return b"".join(chunks) + self._end(answers)

    def _ending(self, answer: ChatChoice) -> dict[str, Any]:
        logprobs = None
        if self._body.logprobs:
            pairs = zip(self._pieces(answer), answer.logprobs, strict=True)
            content: list[Any] = [{"token": text, "logprob": p, "bytes": None, "top_logprobs": []} for text, p in pairs]
            logprobs = {"content": content, "refusal": None}
        reason = "tool_calls" if answer.calls else "stop" if answer.stopped else "length"
        return {"finish_reason": reason, "logprobs": logprobs}


class Completions(_OpenAi):
    _prefix, _kinds = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, body: bytes, chat: Chat, model: str) -> None:
        read = msgspec.json.decode(body, type=_TextBody)
        changes, given = self._begin(read, chat, model), read.prompt
        prompts: list[Any] = [given] if isinstance(given, str) or all(type(p) is int for p in given) else given
        if len(prompts) * self.n > MOST_CHOICES:
            raise InputError(f"a request may ask for at most {MOST_CHOICES} completions")
        self.asks = [ChatRequest(text=p) if isinstance(p, str) else ChatRequest(tokens=as_tokens(p)) for p in prompts]
        for ask in self.asks:
            ask.changes = changes

    def whole(self, answers: list[ChatChoice]) -> dict[str, Any]:
        return self._whole([{"index": i, "text": a.text, **self._ending(a)} for i, a in enumerate(answers)], answers)

    def opening(self, prompt_tokens: int) -> bytes:
        return b""

    def piece(self, choice: int, text: str) -> bytes:
        return self._chunk(choice, text=text)

    def closing(self, answers: list[ChatChoice]) -> bytes:
        return b"".join(self._chunk(i, text="", **self._ending(a)) for i, a in enumerate(answers)) + self._end(answers)

    def _ending(self, answer: ChatChoice) -> dict[str, Any]:
        wanted = self._body.logprobs is not None and self._body.logprobs is not False
        logprobs = {"tokens": self._pieces(answer), "token_logprobs": answer.logprobs} if wanted else None
        return {
            "finish_reason": "stop" if answer.stopped else "length",
            "logprobs": logprobs,
            "token_ids": answer.tokens,
        }


def _message(read: _Message) -> Message:
    content = read.content or ""
    text = content if isinstance(content, str) else join_contents(map(_part, content))
    message: Message = {"role": "system" if read.role == "developer" else read.role, "content": text}
    if read.tool_calls and read.role == "assistant":
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.function.name, "arguments": _arguments(c.function)}}
            for c in read.tool_calls
        ]
    return message | ({"tool_call_id": read.tool_call_id or ""} if read.role == "tool" else {})


def _part(part: _Part) -> Content:
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    return part.text if part.type == "text" else [{"type": "image", "image": url}]


def _arguments(called: _Called) -> Any:
    try:
        return msgspec.json.decode(called.arguments or "{}") if isinstance(called.arguments, str) else called.arguments
    except msgspec.DecodeError as error:
        raise InputError(f"the arguments of a call of {called.name} are not JSON") from error


def _calls(answer: ChatChoice, numbered: bool = False) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        | ({"index": index} if numbered else {})
        for index, call in enumerate(answer.calls)
    ]
    return {"tool_calls": calls} if calls else {}
