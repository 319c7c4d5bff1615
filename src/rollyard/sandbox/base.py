"""The interface of a sandbox. What the code does is a `Run`; only a fault of the sandbox itself is raised."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

Limit = Literal["time", "memory", "processes", "output"]
_FENCE = re.compile(r"^[ \t]*```([\w+]*)[^\n]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Program:
    code: str
    stdin: str = ""
    language: str = "python"
    seconds: float = 10.0
    memory_mb: int = 1024
    processes: int = 64  # threads count too
    output_bytes: int = 1 << 16


@dataclass(frozen=True, slots=True)
class Run:
    stdout: str
    stderr: str
    status: int | None
    stopped: Limit | None = None


class Sandbox(ABC):
    concurrency: int  # how many programs it can be expected to run at once
    slack_s: float  # how much longer than a program's own limit an answer may take

    def check(self, language: str) -> None:  # noqa: B027
        """Raise `SetupError` if it cannot run such code."""

    @abstractmethod
    async def run(self, program: Program) -> Run:
        """It raises `ServiceError`. If it is cancelled, it leaves no process of its own behind."""

    async def close(self) -> None:  # noqa: B027
        pass


def fenced_code(text: str) -> list[tuple[str, str]]:
    """The language and the content of each Markdown block."""
    return _FENCE.findall(text) if text.count("```") <= 1000 else []
