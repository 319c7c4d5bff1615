"""This module makes a tool of a typed Python function, with a schema from its signature and docstring."""

import functools
import inspect
import json
import sys
import typing
from collections.abc import Callable
from typing import Any

from rollyard.errors import InputError, describe
from rollyard.process.tasks import in_thread
from rollyard.tools.base import Episode, Tool, ToolError, ToolResult
from rollyard.types import ToolCall

ASYNC_CONCURRENCY, THREAD_CONCURRENCY = 4096, 256


class Function(Tool):
    """This tool calls a function. A parameter named `episode` gets the episode, and the model does not see it."""

    def __init__(
        self, function: Callable[..., Any], *, name: str | None = None, description: str | None = None, **limits: Any
    ) -> None:
        import docstring_parser
        import pydantic

        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        name = name or getattr(inner, "__name__", type(inner).__name__)
        if name == "<lambda>":
            raise InputError("a lambda has no name for the model to call: use rollyard.tools.Function(f, name=...)")
        body = inner if inspect.isroutine(inner) else type(inner).__call__
        self._function, self._is_async = function, inspect.iscoroutinefunction(body)
        doc = docstring_parser.parse(inspect.getdoc(inner) or "")
        try:
            parameters = _unbound_parameters(function)
            self._wants_episode = parameters.pop("episode", None) is not None
            # The fields are numbered and have aliases, as pydantic refuses names such as `schema` or `_x`.
            self._names = {f"p{index}": key for index, key in enumerate(parameters)}
            fields: dict[str, Any] = {}
            for field, parameter in zip(self._names, parameters.values(), strict=True):
                hint = typing.Annotated[_type_hint(body, parameter), pydantic.Field(alias=parameter.name)]  # type: ignore[valid-type]
                fields[field] = hint, ... if parameter.default is parameter.empty else parameter.default
            self._validator = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
            schema = _simplify_schema(self._validator.model_json_schema())
        except Exception as error:
            raise InputError(f"no schema can be made of the tool {name}: {describe(error)}") from error
        for documented in doc.params:
            if documented.arg_name in parameters and documented.description:
                schema["properties"][documented.arg_name].setdefault("description", documented.description)
        schema.pop("additionalProperties")
        description = description or (doc.description or "").strip()
        defaults = {"concurrency": ASYNC_CONCURRENCY if self._is_async else THREAD_CONCURRENCY}
        super().__init__([{"name": name, "description": description, "parameters": schema}], **(defaults | limits))

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        try:
            arguments = self._validator.model_validate(call.arguments)
        except sys.modules["pydantic"].ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()[:5])
            raise ToolError(f"its arguments are wrong ({'; '.join(problems)})") from None
        keywords = {self._names[field]: getattr(arguments, field) for field in arguments.model_fields_set}
        if self._wants_episode:
            keywords["episode"] = episode
        invoke = functools.partial(self._function, **keywords)
        value = invoke() if self._is_async else await in_thread(invoke, interrupt=True)
        return _to_result(await value if inspect.isawaitable(value) else value)


def _unbound_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters that a caller can name, without those that a `functools.partial` has bound."""
    bound, parameters = getattr(function, "keywords", {}), inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
        raise TypeError("it has a parameter that cannot be given by name")
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound}


def _type_hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolve one annotation alone, as those of `episode` and the result may be imported only for type checkers."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"x": parameter.annotation}})
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return typing.get_type_hints(holder, names, names, include_extras=True)["x"]


def _simplify_schema(schema: Any) -> Any:
    """Drop pydantic's titles, which only cost tokens, and order the keys as transformers does."""
    if isinstance(schema, list):
        return [_simplify_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: schema[key] for key in sorted(schema.keys() - {"title"}, key=lambda key: (key != "type", key))}
    for key, value in result.items():
        if key in ("properties", "$defs") and isinstance(value, dict):  # these keys are the user's, and may be `title`
            result[key] = {name: _simplify_schema(item) for name, item in value.items()}
        elif key not in ("default", "const", "enum", "examples"):
            result[key] = _simplify_schema(value)
    return result


def _to_result(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    pillow = sys.modules.get("PIL.Image")
    if pillow and (images := [item for item in items if isinstance(item, pillow.Image)]):
        return ToolResult("\n".join(_to_text(item) for item in items if not isinstance(item, pillow.Image)), images)
    return ToolResult(_to_text(value))


def _to_text(value: Any) -> str:
    if hasattr(value, "model_dump_json"):
        return str(value.model_dump_json())
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return "" if value is None else str(value)
