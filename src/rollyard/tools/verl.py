"""This module runs tools that were written for verl, and reads the entries of verl's tool config."""

import contextlib
import importlib
import inspect
import os
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rollyard.chat.images import from_png
from rollyard.chat.messages import images_in, without_nulls
from rollyard.errors import InputError, ServiceError, describe
from rollyard.process.limits import CallLimiter
from rollyard.process.usercode import load_function
from rollyard.tools import verl_stubs
from rollyard.tools.base import Episode, Tool, ToolResult, full_schema
from rollyard.tools.code import Code
from rollyard.tools.search import Search
from rollyard.types import ToolCall


def is_verl_tool(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("create", "execute", "release")) and not isinstance(value, type)


def build_tool(class_name: str, entry: dict[str, Any], folder: Path) -> Tool:
    """Build the tool for an entry of verl's config. `folder` holds that file, and may hold the tool's module."""
    config, schema = entry.get("config") or {}, entry.get("tool_schema")
    limits: dict[str, Any] = {key: entry[key] for key in ("concurrency", "rate", "timeout_s") if key in entry}
    if config.get("type", "native") != "native":
        raise InputError(f"its type is {config['type']!r}, and only `native` is known; for MCP, write `- mcp: URL`")
    module, _, name = class_name.rpartition(".")
    if module.partition(".")[0] in ("verl", "llm_d_rl_verl_bench") and name in ("SandboxFusionTool", "SearchTool"):
        tool = _built_in_equivalent(name, config, limits)
        tool.schemas = [full_schema(schema)] if schema else tool.schemas
        return tool
    sys.path += [path for path in (str(folder), os.getcwd()) if path not in sys.path]
    importlib.invalidate_caches()
    with verl_stubs.installed():
        if ":" in class_name:
            cls = load_function(str(folder / class_name))
        else:
            cls = getattr(importlib.import_module(module), name)
        schema_class = sys.modules.get("verl.tools.schemas", verl_stubs).OpenAIFunctionToolSchema
        with contextlib.redirect_stdout(None):  # verl prints each schema
            instance = cls(config=config, tool_schema=schema and schema_class.model_validate(schema))
    return VerlTool(instance, entry.get("lifecycle", config.get("lifecycle")), **limits)


def _built_in_equivalent(name: str, config: dict[str, Any], limits: dict[str, Any]) -> Tool:
    """Return our tool for verl's sandbox or search tool. Their `rate_limit` is a concurrency cap, despite its name."""
    if caps := [config[key] for key in ("rate_limit", "num_workers") if config.get(key)]:
        limits = {"concurrency": min(caps)} | limits
    if name == "SearchTool":
        if "retrieval_service_url" not in config:
            raise InputError("its config needs retrieval_service_url")
        limits = {"timeout_s": config.get("timeout", config.get("timeout_s", 30))} | limits
        return Search(config["retrieval_service_url"], topk=config.get("topk", 3), **limits)
    bounds = {"seconds": config.get("default_timeout", 30), "memory_mb": config.get("memory_limit_mb", 1024)}
    return Code(config.get("default_language", "python"), sandbox=config.get("sandbox_fusion_url"), **bounds, **limits)


class VerlTool(Tool):
    """This tool wraps a verl `BaseTool`, with an instance for each call or, in the older style, each trajectory."""

    def __init__(self, tool: Any, lifecycle: str | None = None, **limits: Any) -> None:
        if lifecycle not in (None, "call", "trajectory"):
            raise InputError(f"lifecycle must be `call` or `trajectory`, not {lifecycle!r}")
        schema = getattr(tool, "tool_schema", None) or tool.get_openai_tool_schema()
        plain = schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
        super().__init__([plain], **limits)
        self._tool, self._name = tool, self.schemas[0]["function"]["name"]
        self._per_trajectory = lifecycle == "trajectory" or (lifecycle is None and _is_per_trajectory(tool.create))
        self._instances: dict[Episode, str] = {}

    async def open(self) -> None:
        self._releases = CallLimiter(1, None, self.timeout_s)

    async def begin(self, episode: Episode) -> None:
        if self._per_trajectory:
            id = self._instances[episode] = uuid.uuid4().hex  # stored now, so that a failed `create` is released
            created = await self._tool.create(id, **self._kwargs(episode, "create"))
            self._instances[episode] = _instance_id(created) or id

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        if self._per_trajectory:
            kwargs = self._kwargs(episode, "execute")
            return _to_result(await self._tool.execute(self._instances[episode], call.arguments, **kwargs))
        id = _instance_id(await self._tool.create(create_kwargs=self._kwargs(episode, "create")))
        try:
            return _to_result(await self._tool.execute(id, call.arguments, agent_data=_agent_data(episode)))
        finally:
            try:
                await self._releases.run_cleanup(self._tool.release(id))
            except Exception as error:
                raise ServiceError(f"its release failed: {describe(error)}") from error

    async def end(self, episode: Episode, complete: bool) -> float | None:
        if (id := self._instances.pop(episode, None)) is None:
            return None
        try:
            if complete and hasattr(self._tool, "calc_reward"):
                return await self._tool.calc_reward(id, **self._kwargs(episode, "calc_reward"))  # type: ignore[no-any-return]
            return None
        finally:
            await self._releases.run_cleanup(self._tool.release(id, **self._kwargs(episode, "release")))

    async def close(self) -> None:
        await self._releases.drain()

    def _kwargs(self, episode: Episode, step: str) -> dict[str, Any]:
        return (_tools_kwargs(episode).get(self._name) or {}).get(f"{step}_kwargs") or {}


def _is_per_trajectory(create: Any) -> bool:
    """Tell whether `create` is in verl's older style, which names the row's keywords itself or returns a bare id."""
    signature = inspect.signature(create)
    code = getattr(inspect.unwrap(create), "__code__", None)
    names = {p.name for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    uses_create_kwargs = "create_kwargs" in names or "create_kwargs" in getattr(code, "co_consts", ())
    return not uses_create_kwargs and bool(names - {"instance_id"} or signature.return_annotation in (str, "str"))


def _instance_id(created: Any) -> Any:
    return created[0] if isinstance(created, tuple) else created


def _to_result(executed: Any) -> ToolResult:
    response, reward, metrics = executed
    if getattr(response, "video", None):
        raise ServiceError("it returned a video, and only text and images are supported")
    text = (response.text or "") if hasattr(response, "text") else str(response)
    return ToolResult(text, getattr(response, "image", None) or (), reward, metrics or None)


def _tools_kwargs(episode: Episode) -> dict[str, Any]:
    extra = episode.metadata.get("extra_info")
    tools_kwargs = (isinstance(extra, dict) and extra.get("tools_kwargs")) or episode.metadata.get("tools_kwargs")
    return without_nulls(tools_kwargs) if isinstance(tools_kwargs, dict) else {}


class _AgentData(SimpleNamespace):
    """This class has what tools read from verl's `AgentData`. The history is copied only when a tool reads it."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.episode.messages  # type: ignore[no-any-return]

    @property
    def image_data(self) -> list[Any]:
        return list(map(from_png, images_in(self.messages)))


def _agent_data(episode: Episode) -> _AgentData:
    if _AgentData not in episode.state:
        fields = {"tools_kwargs": _tools_kwargs(episode), "extra_fields": {}, "metrics": {}, "video_data": None}
        episode.state[_AgentData] = _AgentData(episode=episode, request_id=uuid.uuid4().hex, **fields)
    return episode.state[_AgentData]  # type: ignore[no-any-return]
