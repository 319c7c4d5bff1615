"""A typed Python function as a tool."""

import functools
import inspect
import json
import sys
import typing
from collections.abc import Callable
from typing import Any

from rollyard.errors import InputError, describe
from rollyard.process.usercode import in_thread
from rollyard.tools.base import Episode, Tool, ToolError, ToolResult
from rollyard.types import ToolCall

ASYNC_CONCURRENCY, THREADS = 4096, 256


class Function(Tool):
    """The schema comes from its signature and docstring. A parameter named `episode` gets that, and is not shown."""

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
            parameters = _shown_parameters(function)
            self._wants_episode = parameters.pop("episode", None) is not None
            # Fields go by aliases, so that a parameter may have any name, such as `schema` or `_x`.
            self._names = {f"p{index}": key for index, key in enumerate(parameters)}
            fields: dict[str, Any] = {
                field: (
                    typing.Annotated[_hint(body, parameters[key]), pydantic.Field(alias=key)],
                    ... if parameters[key].default is inspect.Parameter.empty else parameters[key].default,
                )
                for field, key in self._names.items()
            }
            self._model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
            schema = _tidied(self._model.model_json_schema())
        except Exception as error:
            raise InputError(f"no schema can be made of the tool {name}: {describe(error)}") from error
        for told in doc.params:
            if told.arg_name in parameters and told.description:
                schema["properties"][told.arg_name].setdefault("description", told.description)
        schema.pop("additionalProperties")
        description = description or (doc.description or "").strip()
        defaults = {"concurrency": ASYNC_CONCURRENCY if self._is_async else THREADS}
        super().__init__([{"name": name, "description": description, "parameters": schema}], **(defaults | limits))

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        try:
            checked = self._model.model_validate(call.arguments)
        except sys.modules["pydantic"].ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])
            raise ToolError(f"its arguments are wrong ({'; '.join(faults)})") from None
        keywords = {self._names[field]: getattr(checked, field) for field in checked.model_fields_set}
        work = functools.partial(self._function, **keywords, **({"episode": episode} if self._wants_episode else {}))
        value = work() if self._is_async else await in_thread(work)
        return as_result(await value if inspect.isawaitable(value) else value)


def _shown_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """What a partial has bound is not the model's to change."""
    bound, parameters = getattr(function, "keywords", {}), inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
        raise TypeError("it has a parameter that cannot be given by name")
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound}


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Each is resolved alone, as those of `episode` and of the result may be imported only for type checkers."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"x": parameter.annotation}})
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return typing.get_type_hints(holder, names, names, include_extras=True)["x"]


def _tidied(schema: Any, names: bool = False) -> Any:
    """Without pydantic's titles, which only cost tokens. `names` says that the keys are the user's."""
    if isinstance(schema, list):
        return [_tidied(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    keys = list(schema) if names else sorted(schema.keys() - {"title"}, key=lambda key: (key != "type", key))
    kept = () if names else ("default", "const", "enum", "examples")
    return {k: schema[k] if k in kept else _tidied(schema[k], not names and k in ("properties", "$defs")) for k in keys}


def as_result(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    items, pillow = value if isinstance(value, list | tuple) else [value], sys.modules.get("PIL.Image")
    if images := [item for item in items if pillow and isinstance(item, pillow.Image)]:
        return ToolResult("\n".join(_text(item) for item in items if not any(item is i for i in images)), images)
    return ToolResult(_text(value))


def _text(value: Any) -> str:
    if hasattr(value, "model_dump_json"):
        return str(value.model_dump_json())
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return "" if value is None else str(value)
