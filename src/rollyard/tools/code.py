"""Runs the model's code, each time afresh."""

from typing import Any

from rollyard.chat.calls import Tag
from rollyard.process.limits import check_positive
from rollyard.process.usercode import in_thread
from rollyard.sandbox import Program, Sandbox, make_sandbox
from rollyard.sandbox.base import fenced_code
from rollyard.tools.base import Episode, Tool, ToolError, ToolResult, schema_for
from rollyard.types import ToolCall


class Code(Tool):
    """`sandbox` is as the yard's, which is the default. `seconds` is for the code: past it, the model is told."""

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
        description = (
            description or f"Run a {language} program and return what it prints. Nothing is kept between runs."
        )
        super().__init__([schema_for(name, description, "code", "The whole program.")], **limits)
        self._bounds: dict[str, Any] = {"memory_mb": memory_mb, "processes": processes, "output_bytes": output_bytes}
        for key, value in self._bounds.items():
            check_positive(key, value, whole=True)
        check_positive("seconds", seconds)
        self._language, self._seconds, self._limits, self._own = language, seconds, limits, sandbox
        self._use(sandbox or "local")

    def _use(self, default: str) -> None:
        self._sandbox: Sandbox = make_sandbox(self._own or default)
        self.concurrency = self._limits.get("concurrency", self._sandbox.concurrency)
        self.timeout_s = self._limits.get("timeout_s", self._seconds + self._sandbox.slack_s)

    async def open(self) -> None:
        await in_thread(lambda: self._sandbox.check(self._language))

    async def call(self, call: ToolCall, episode: Episode) -> ToolResult:
        code = call.arguments.get("code")
        if not isinstance(code, str) or not code.strip():
            raise ToolError("it needs the argument `code`, a string")
        if code.lstrip().startswith("```") and (blocks := fenced_code(code)):
            code = "\n".join(block for _, block in blocks)
        run = await self._sandbox.run(Program(code, language=self._language, seconds=self._seconds, **self._bounds))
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
