"""The interface of a chat API: requests in, and answers and errors out. Pure."""

import logging
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import msgspec

from rollyard.chat import Chat
from rollyard.episode.branch import ChatChoice, ChatRequest
from rollyard.errors import InputError, RollyardError
from rollyard.types import Message, Schema

MOST_CHOICES = 128


class ApiError(RollyardError):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class ChatApi(ABC):
    """One request, as it is read. An image is a part whose `image` is still its URL."""

    asks: list[ChatRequest]
    n = 1
    streams = False

    @abstractmethod
    def __init__(self, body: bytes, chat: Chat, model: str) -> None: ...

    @abstractmethod
    def whole(self, answers: list[ChatChoice]) -> dict[str, Any]: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> bytes:
        """The first events of a stream."""

    @abstractmethod
    def piece(self, choice: int, text: str) -> bytes: ...

    @abstractmethod
    def closing(self, answers: list[ChatChoice]) -> bytes:
        """All that follows the text."""

    @staticmethod
    @abstractmethod
    def error(denied: ApiError) -> dict[str, Any]: ...

    @classmethod
    def broken(cls, denied: ApiError) -> bytes:
        return event(cls.error(denied))


def event(data: Any, name: str | None = None) -> bytes:
    return (b"event: %s\n" % name.encode() if name else b"") + b"data: %s\n\n" % msgspec.json.encode(data)


def given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def function(name: str, description: str | None, parameters: dict[str, Any] | None) -> Schema:
    if not isinstance((parameters or {}).get("properties", {}), dict):
        raise InputError(f"the properties of the tool {name} must be an object")
    return {"type": "function", "function": given(name=name, description=description, parameters=parameters)}


def with_names(messages: list[Message]) -> list[Message]:
    """Templates want a result's tool by name, and the APIs give only its call's id."""
    if not messages:
        raise InputError("messages must not be empty")
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in names:
            message["name"] = names[message["tool_call_id"]]
    return messages


@cache
def warn_of_forcing() -> None:
    logging.getLogger("rollyard").warning("a tool_choice that forces a call is taken as auto: the model decides")
