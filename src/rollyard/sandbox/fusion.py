"""This sandbox sends each program to the `/run_code` route of a Sandbox Fusion server."""

import msgspec

from rollyard.process.http import RetryableError, ServiceClient
from rollyard.sandbox.base import Limit, Program, ProgramResult, Sandbox

COMPILE_TIMEOUT_S = 10.0


class _CommandResult(msgspec.Struct):
    status: str
    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None


class _RunCodeResponse(msgspec.Struct):
    status: str
    message: str | None = None
    compile_result: _CommandResult | None = None
    run_result: _CommandResult | None = None

    def __post_init__(self) -> None:
        result = self.run_result or self.compile_result
        if self.status not in ("Success", "Failed") or result is None or result.status == "Error":
            detail = self.message or (result and result.stderr) or "with no result"
            raise RetryableError(f"{self.status}, {detail[:200]}")


class FusionSandbox(Sandbox):
    concurrency = 16
    overhead_s = COMPILE_TIMEOUT_S + 20.0

    def __init__(self, url: str) -> None:
        self._client = ServiceClient(url, "/run_code")

    async def run(self, program: Program) -> ProgramResult:
        body = {"code": program.code, "language": program.language, "stdin": program.stdin}
        timeouts = {"run_timeout": program.seconds, "compile_timeout": COMPILE_TIMEOUT_S}
        response = await self._client.post(body | timeouts | {"memory_limit_MB": program.memory_mb}, _RunCodeResponse)
        result = response.run_result or response.compile_result
        assert result
        stdout, stderr = result.stdout or "", result.stderr or ""
        stopped: Limit | None = "time" if result.status == "TimeLimitExceeded" else None
        if len(stdout) + len(stderr) > (size := program.output_bytes):
            stopped = "output"
        return ProgramResult(stdout=stdout[:size], stderr=stderr[:size], status=result.return_code, stopped=stopped)

    async def close(self) -> None:
        await self._client.close()
