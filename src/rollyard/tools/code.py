"""This module has the code interpreter tool."""

import dataclasses
from typing import Any

from rollyard.chat.calls import Tag
from rollyard.errors import check_positive
from rollyard.process.tasks import in_thread
from rollyard.sandbox import Program, make_sandbox
from rollyard.sandbox.base import code_blocks
from rollyard.tools.base import Episode, Tool, ToolError, ToolResult, one_string_schema
from rollyard.types import ToolCall


class Code(Tool):
    """This tool runs the model's code as a new program for each call, by default in the yard's sandbox."""

    def __init__(
        self,
        language: str = "python",
        *,
        sandbox: str | None = None,
        seconds: float = 10.0,
        memory_mb: int = 1024,
        processes: int = 64,
        output_bytes: int = 1 << 16,
        name: str = "code_interpreter",
        description: str | None = None,
        **limits: Any,
    ) -> None:
        default_description = f"Run a {language} program and return what it prints. Nothing is kept between runs."
        schema = one_string_schema(name, description or default_description, "code", "The whole program.")
        super().__init__([schema], **limits)
        self._template = Program(
            "", language=language, seconds=seconds, memory_mb=memory_mb, processes=processes, output_bytes=output_bytes
        )
        for field in ("memory_mb", "processes", "output_bytes", "seconds"):
            check_positive(field, getattr(self._template, field), whole=field != "seconds")
        self._user_limits, self._user_sandbox = limits, sandbox
        self._set_default_sandbox("local")

    def _set_default_sandbox(self, name: str) -> None:
        """`ToolCache` calls this with the yard's sandbox. What the user gave to the constructor wins."""
        self._sandbox = make_sandbox(self._user_sandbox or name)
        self.concurrency = self._user_limits.get("concurrency", self._sandbox.concurrency)
        self.timeout_s = self._user_limits.get("timeout_s", self._template.seconds + self._sandbox.overhead_s)

    async def open(self) -> None:
        await in_thread(lambda: self._sandbox.check(self._template.language))

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        code = call.arguments.get("code")
        if not isinstance(code, str) or not code.strip():
            raise ToolError("it needs the argument `code`, a string")
        if code.lstrip().startswith("```") and (blocks := code_blocks(code)):
            code = "\n".join(block for _, block in blocks)
        run = await self._sandbox.run(dataclasses.replace(self._template, code=code))
        text = run.stdout + run.stderr
        if run.stopped:
            text = f"{text}\nThe program was stopped at its limit on {run.stopped}.".lstrip()
        elif not text.strip():
            text = f"The program printed nothing, and ended with status {run.status}."
        return ToolResult(text, info={"status": run.status, "stopped": run.stopped}, cut=run.stopped == "output")

    async def close(self) -> None:
        await self._sandbox.close()

    def tags(self) -> dict[str, Tag]:
        return {"code": Tag(self.schemas[0]["function"]["name"], "code", "interpreter")}
