"""verl's `BaseTool` classes, in both of their lifecycles."""

import contextlib
import inspect
import sys
import uuid
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from rollyard.chat.messages import without_nulls
from rollyard.errors import InputError, ServiceError, describe
from rollyard.process.limits import CallLimiter
from rollyard.tools import verl_stand_in
from rollyard.tools.base import Episode, Tool, ToolResult, full_schema
from rollyard.tools.code import Code
from rollyard.tools.search import Search
from rollyard.types import Schema, ToolCall


def is_verl_tool(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("create", "execute", "release")) and not isinstance(value, type)


def built_in(class_name: str, config: dict[str, Any], schema: Schema | None, limits: dict[str, Any]) -> Tool | None:
    """Ours in the place of verl's own sandbox and search tools, and of llm-d-rl's. Their `rate_limit` is a cap."""
    module, _, name = class_name.rpartition(".")
    if module.partition(".")[0] not in ("verl", "llm_d_rl_verl_bench") or name not in (
        "SandboxFusionTool",
        "SearchTool",
    ):
        return None
    if caps := [config[key] for key in ("rate_limit", "num_workers") if config.get(key)]:
        limits = {"concurrency": min(caps)} | limits
    tool: Tool
    if name == "SearchTool":
        if "retrieval_service_url" not in config:
            raise InputError("its config needs retrieval_service_url")
        limits = {"timeout_s": config.get("timeout", config.get("timeout_s", 30))} | limits
        tool = Search(config["retrieval_service_url"], topk=config.get("topk", 3), **limits)
    else:
        bounds = {"seconds": config.get("default_timeout", 30), "memory_mb": config.get("memory_limit_mb", 1024)}
        sandbox = config.get("sandbox_fusion_url") or None
        tool = Code(config.get("default_language", "python"), sandbox=sandbox, **bounds, **limits)
    tool.schemas = [full_schema(schema)] if schema else tool.schemas
    return tool


def build(cls: Any, config: dict[str, Any], schema: Schema | None) -> Any:
    schemas = sys.modules.get("verl.tools.schemas", verl_stand_in)
    with contextlib.redirect_stdout(None):  # verl prints each schema
        return cls(config=config, tool_schema=schema and schemas.OpenAIFunctionToolSchema.model_validate(schema))


class VerlTool(Tool):
    def __init__(self, tool: Any, lifecycle: str | None = None, **limits: Any) -> None:
        if lifecycle not in (None, "call", "trajectory"):
            raise InputError(f"lifecycle must be `call` or `trajectory`, not {lifecycle!r}")
        schema = getattr(tool, "tool_schema", None) or tool.get_openai_tool_schema()
        plain = schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
        super().__init__([plain], **limits)
        self._tool, self._name = tool, self.schemas[0]["function"]["name"]
        self._lasting = lifecycle == "trajectory" or (lifecycle is None and _is_older(tool.create))
        self._instances: dict[Episode, str] = {}

    async def open(self) -> None:
        self._releases = CallLimiter(1, None, self.timeout_s)

    async def begin(self, episode: Episode) -> None:
        if self._lasting:
            id = self._instances[episode] = uuid.uuid4().hex
            self._instances[episode] = _id(await self._tool.create(id, **self._keywords(episode, "create"))) or id

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        if self._lasting:
            keywords = self._keywords(episode, "execute")
            return _result(await self._tool.execute(self._instances[episode], call.arguments, **keywords))
        id = _id(await self._tool.create(create_kwargs=self._keywords(episode, "create")))
        try:
            return _result(await self._tool.execute(id, call.arguments, agent_data=_agent_data(episode)))
        finally:
            with _as_service("release"):
                await self._releases.surely(self._tool.release(id))

    async def end(self, episode: Episode, complete: bool) -> float | None:
        if (id := self._instances.pop(episode, None)) is None:
            return None
        try:
            if complete and hasattr(self._tool, "calc_reward"):
                return await self._tool.calc_reward(id, **self._keywords(episode, "calc_reward"))  # type: ignore[no-any-return]
            return None
        finally:
            await self._releases.surely(self._tool.release(id, **self._keywords(episode, "release")))

    async def close(self) -> None:
        await self._releases.drain()

    def _keywords(self, episode: Episode, step: str) -> dict[str, Any]:
        return (_tools_kwargs(episode).get(self._name) or {}).get(f"{step}_kwargs") or {}


@contextlib.contextmanager
def _as_service(step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ServiceError(f"its {step} failed: {describe(error)}") from error


def _is_older(create: Any) -> bool:
    """Written for one instance a trajectory: it names the row's keywords itself, or returns a bare id."""
    signature, code = inspect.signature(create), getattr(inspect.unwrap(create), "__code__", None)
    names = {p.name for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    knows_newer = "create_kwargs" in names or "create_kwargs" in getattr(code, "co_consts", ())
    return not knows_newer and bool(names - {"instance_id"} or signature.return_annotation in (str, "str"))


def _id(created: Any) -> Any:
    return created[0] if isinstance(created, tuple) else created


def _result(executed: Any) -> ToolResult:
    response, reward, metrics = executed
    if getattr(response, "video", None):
        raise ServiceError("it returned a video, and only text and images are supported")
    text = (response.text or "") if hasattr(response, "text") else str(response)
    return ToolResult(text, getattr(response, "image", None) or (), reward, metrics or None)


def _tools_kwargs(episode: Episode) -> dict[str, Any]:
    extra = episode.metadata.get("extra_info")
    found = (isinstance(extra, dict) and extra.get("tools_kwargs")) or episode.metadata.get("tools_kwargs")
    return without_nulls(found) if isinstance(found, dict) else {}


class _AgentData(SimpleNamespace):
    """What verl's tools read of its AgentData. The history is copied only for one that looks at it."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.episode.messages  # type: ignore[no-any-return]

    @property
    def image_data(self) -> list[Any]:
        from rollyard.chat.images import from_png
        from rollyard.chat.messages import images_in

        return list(map(from_png, images_in(self.messages)))


def _agent_data(episode: Episode) -> _AgentData:
    if _AgentData not in episode.state:
        fields = {"tools_kwargs": _tools_kwargs(episode), "extra_fields": {}, "metrics": {}, "video_data": None}
        episode.state[_AgentData] = _AgentData(episode=episode, request_id=uuid.uuid4().hex, **fields)
    return episode.state[_AgentData]  # type: ignore[no-any-return]
