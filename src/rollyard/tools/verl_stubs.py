"""These stubs replace what a tool imports from verl, so that it can run on a machine without verl."""

import contextlib
import importlib.util
import sys
import types
import uuid
from collections.abc import Iterator
from typing import Any, Self

_PACKAGES = ("verl", "verl.tools", "verl.utils")
_MODULES = ("verl.tools.base_tool", "verl.tools.schemas", "verl.utils.rollout_trace")


class _Model(dict[str, Any]):
    """This class imitates as much of a pydantic model as tools use: fields as attributes, at any depth."""

    def __init__(self, mapping: Any = (), /, **fields: Any) -> None:
        for key, value in dict(mapping, **fields).items():
            self[key] = _Model(value) if isinstance(value, dict) else value

    def __getattr__(self, name: str) -> Any:
        if name in self or name in ("text", "image", "video", "description", "enum"):
            return self.get(name)
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    @classmethod
    def model_validate(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return {key: v.model_dump() if isinstance(v, _Model) else v for key, v in self.items() if v is not None}


OpenAIFunctionToolSchema = OpenAIFunctionSchema = OpenAIFunctionParametersSchema = _Model
OpenAIFunctionPropertySchema = ToolResponse = _Model


def rollout_trace_op(function: Any) -> Any:
    return function


class BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        self.config, self.tool_schema = config, tool_schema  # an override of the method below may read both
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it needs a tool_schema")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **keywords: Any) -> Any:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **keywords: Any) -> Any:
        raise NotImplementedError

    async def calc_reward(self, instance_id: str, **keywords: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **keywords: Any) -> None:
        pass


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Install the stubs as verl's modules if it is missing. They are removed again, so that no other code sees them."""
    names = () if "verl" in sys.modules or importlib.util.find_spec("verl") else _PACKAGES + _MODULES
    for name in names:
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update({key: value for key, value in globals().items() if not key.startswith("_")}, __path__=[])
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
