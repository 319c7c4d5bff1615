"""The tools of an MCP server, over stdio or HTTP, through the official SDK."""

import asyncio
import base64
import contextlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from rollyard.errors import InputError, ServiceError, SetupError, describe, require
from rollyard.process.http_client import is_url, shown
from rollyard.tools.base import Episode, Tool, ToolError, ToolResult, full_schema
from rollyard.types import ToolCall

START_S = 60.0
_INVALID_PARAMS, _CONNECTION_CLOSED = -32602, -32000


class Mcp(Tool):
    """`server` is a URL, or the command that starts one. All episodes share it; if it is lost, it is started again."""

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        only: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        **limits: Any,
    ) -> None:
        super().__init__([], **({"concurrency": 64} | limits))
        self._url = str(server) if is_url(server) else None
        self._command = shlex.split(server) if isinstance(server, str) else [str(word) for word in server]
        if not self._command:
            raise InputError("an MCP server needs a URL or a command")
        self._name = shown(self._url) if self._url else " ".join(self._command[:2])
        self._only, self._cwd = [only] if isinstance(only, str) else only, cwd
        self._env, self._headers = ({key: str(value) for key, value in (m or {}).items()} for m in (env, headers))
        self._keeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._sdk = require("mcp", "An MCP server", "mcp")
        listed: list[Any] = []
        try:
            async with asyncio.timeout(START_S):
                client, cursor = await self._connected(), None
                while cursor is not False:
                    page = await client.list_tools(cursor=cursor)
                    listed, cursor = listed + page.tools, page.next_cursor or False
        except Exception as error:
            raise SetupError(f"the MCP server {self._name} cannot be used: {_cause(error)}") from error
        if unknown := set(self._only or ()) - {tool.name for tool in listed}:
            has = ", ".join(tool.name for tool in listed)
            raise InputError(f"the MCP server {self._name} has no tool {min(unknown)!r}; it has {has}")
        self.schemas = [
            full_schema({"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema})
            for tool in listed
            if self._only is None or tool.name in self._only
        ]

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        leave = None
        try:
            client, leave = await self._connected(), self._leave
            result = await client.call_tool(call.name, call.arguments)
        except Exception as error:
            code = getattr(error, "code", None)
            if code == _INVALID_PARAMS:
                raise ToolError(str(error)) from error
            if leave and code in (None, _CONNECTION_CLOSED):
                leave.set()
            raise ServiceError(f"the MCP server {self._name}: {_cause(error)}") from error
        blocks = [getattr(block, "resource", block) for block in result.content]
        images = [base64.b64decode(block.data) for block in blocks if getattr(block, "type", "") == "image"]
        texts = [getattr(block, "text", None) or getattr(block, "uri", None) for block in blocks]
        text = "\n".join(map(str, filter(None, texts)))
        if not blocks and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        return ToolResult(text, images)

    async def close(self) -> None:
        if keeper := self._keeper:
            self._keeper = None
            self._leave.set() if self._ready.done() else keeper.cancel()
            await asyncio.wait([keeper])

    async def _connected(self) -> Any:
        if self._keeper is None or self._leave.is_set():
            self._ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
            self._leave: asyncio.Event = asyncio.Event()
            self._keeper = asyncio.create_task(self._keep(self._keeper, self._ready, self._leave))
        return await asyncio.shield(self._ready)

    async def _keep(self, earlier: asyncio.Task[None] | None, ready: asyncio.Future[Any], leave: asyncio.Event) -> None:
        """The SDK's connection must be left by the task that entered it."""
        try:
            await asyncio.wait([earlier]) if earlier else None
            async with contextlib.AsyncExitStack() as stack:
                if self._url:
                    httpx = require("httpx2", "An MCP server", "mcp")
                    limits = httpx.Limits(max_connections=None)
                    http = httpx.AsyncClient(headers=self._headers, timeout=None, limits=limits, trust_env=False)
                    connect = require("mcp.client.streamable_http", "An MCP server", "mcp").streamable_http_client
                    server = connect(self._url, http_client=await stack.enter_async_context(http))
                else:
                    program, *words = self._command
                    server = self._sdk.StdioServerParameters(command=program, args=words, env=self._env, cwd=self._cwd)
                ready.set_result(await stack.enter_async_context(self._sdk.Client(server)))
                await leave.wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
        finally:
            leave.set()
            ready.cancel()


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return describe(error)
