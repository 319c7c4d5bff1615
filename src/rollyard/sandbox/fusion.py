"""A Sandbox Fusion server, through `/run_code`."""

import msgspec

from rollyard.process.http_client import Busy, ServiceClient
from rollyard.sandbox.base import Limit, Program, Run, Sandbox

COMPILE_S = 10.0


class _Stage(msgspec.Struct):
    status: str
    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None


class _Reply(msgspec.Struct):
    status: str
    message: str | None = None
    compile_result: _Stage | None = None
    run_result: _Stage | None = None

    def __post_init__(self) -> None:
        stage = self.run_result or self.compile_result
        if self.status not in ("Success", "Failed") or stage is None or stage.status == "Error":
            raise Busy(f"{self.status}, {(self.message or (stage and stage.stderr) or 'with no result')[:200]}")


class Fusion(Sandbox):
    concurrency, slack_s = 16, COMPILE_S + 20.0

    def __init__(self, url: str) -> None:
        self._service = ServiceClient(url, "/run_code")

    async def run(self, program: Program) -> Run:
        body = {"code": program.code, "language": program.language, "stdin": program.stdin}
        limits = {"run_timeout": program.seconds, "compile_timeout": COMPILE_S, "memory_limit_MB": program.memory_mb}
        reply = await self._service.post(body | limits, _Reply)
        stage = reply.run_result or reply.compile_result
        assert stage
        stdout, stderr, most = stage.stdout or "", stage.stderr or "", program.output_bytes
        stopped: Limit | None = "time" if stage.status == "TimeLimitExceeded" else None
        if len(stdout) + len(stderr) > most:
            stopped = "output"
        return Run(stdout[:most], stderr[:most], stage.return_code, stopped)

    async def close(self) -> None:
        await self._service.close()
