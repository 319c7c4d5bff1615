"""Chat messages in the one form that templates are given."""

from typing import Any

from rollyard.errors import InputError
from rollyard.types import Message

_ROLES = ("system", "user", "assistant", "tool")


def without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def clean_messages(messages: Any) -> list[Message]:
    cleaned = []
    for index, given in enumerate(messages):
        if not isinstance(given, dict) or not isinstance(given.get("role"), str):
            raise InputError(f"message {index} is not an object with a role and content")
        message = without_nulls(given)
        role = message["role"].strip().lower()
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list):
            content = "".join(_text(part, index) for part in content)
        if not isinstance(content, str):
            raise InputError(f"message {index} has no text as its content")
        cleaned.append(message | {"role": role if role in _ROLES else message["role"], "content": content})
    return cleaned


def _text(part: Any, index: int) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind not in ("text", "input_text") or not isinstance(part.get("text"), str):
        raise InputError(f"message {index} has a part of type {kind!r}, and only text is supported")
    return part["text"]  # type: ignore[no-any-return]
