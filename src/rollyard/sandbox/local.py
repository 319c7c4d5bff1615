"""Code on this machine: in bubblewrap, with no network and no files but the interpreter's; or bare, if asked for."""

import asyncio
import contextlib
import functools
import marshal
import os
import selectors
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import IO

from rollyard.errors import ServiceError, SetupError, describe
from rollyard.sandbox import init
from rollyard.sandbox.base import Limit, Program, Run, Sandbox

_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_LANGUAGES = {"python": (_PYTHON, "main.py"), "bash": ("/bin/bash", "main.sh")}
_PACKAGES = list(dict.fromkeys(map(sysconfig.get_path, ("purelib", "platlib"))))
_ENVIRONMENT = {
    "PATH": f"{os.path.dirname(_PYTHON)}:/usr/bin:/bin",
    "PYTHONPATH": ":".join(_PACKAGES),
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",  # each takes 64 MB of address space
}
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_POLL_S = 0.05
_OTHERWISE = "or pass --sandbox with a Sandbox Fusion server's URL, or --sandbox none to run it with your own rights"


class Local(Sandbox):
    """Each program has a thread, so its limits hold however busy the event loop is."""

    slack_s = 20.0

    def __init__(self, isolated: bool) -> None:
        self._isolated = isolated
        self.concurrency = 2 * len(os.sched_getaffinity(0))
        self._works = not isolated

    def check(self, language: str) -> None:
        if language not in _LANGUAGES:
            raise SetupError(f"the local sandbox runs {' and '.join(_LANGUAGES)}; {language} needs Sandbox Fusion")
        if not self._works:
            try:
                trial = self.run_blocking(Program(""))
                if trial.status:
                    raise ServiceError(trial.stderr.strip()[-300:])
            except ServiceError as error:
                raise SetupError(
                    f"a model's code needs a sandbox, and {error}. Install bubblewrap and allow user namespaces, "
                    f"{_OTHERWISE}"
                ) from error
            self._works = True

    async def run(self, program: Program) -> Run:
        stop, outcome = threading.Event(), Future[Run]()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                outcome.set_result(self.run_blocking(program, stop))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name="rollyard-sandbox", daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            stop.set()
            await asyncio.wait([asyncio.wrap_future(outcome)])
            raise

    def run_blocking(self, program: Program, stop: threading.Event | None = None) -> Run:
        interpreter, file = _LANGUAGES[program.language]
        job = {"interpreter": interpreter, "file": file, "memory": program.memory_mb << 20}
        job |= {"processes": program.processes, "code": program.code.encode(errors="replace")}
        job |= {"stdin": program.stdin.encode(errors="replace")}
        command = [_PYTHON, "-I", "-S", "-c", _warden_source()]
        try:
            with contextlib.ExitStack() as stack:
                folder = "/tmp"
                if self._isolated:
                    command = [*_bubblewrap(program), *command]
                else:
                    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                process = subprocess.Popen(
                    command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd="/" if self._isolated else folder,
                    env=_ENVIRONMENT | {"HOME": folder, "TMPDIR": folder},
                    start_new_session=True,
                )
                with process:
                    stdout, stderr, stopped = _watch(process, marshal.dumps(job), program, stop or threading.Event())
        except OSError as error:
            raise ServiceError(f"the sandbox did not start: {describe(error)}") from error
        if not stdout.startswith(init.READY):
            raise ServiceError(f"the sandbox did not start: {stderr.decode(errors='replace').strip()[-300:]}")
        for limit in ("processes", "memory"):
            stopped = limit if process.returncode == init.STOPPED[limit] else stopped
        texts = (data[: program.output_bytes].decode(errors="replace") for data in (stdout[1:], stderr))
        return Run(next(texts), next(texts), None if stopped else process.returncode, stopped)


def _watch(
    process: subprocess.Popen[bytes], job: bytes, program: Program, stop: threading.Event
) -> tuple[bytearray, bytearray, Limit | None]:
    """Returns once every process has ended, which in a sandbox is when the last has closed its output."""
    assert process.stdin and process.stdout and process.stderr
    outputs: dict[IO[bytes], bytearray] = {process.stdout: bytearray(), process.stderr: bytearray()}
    stopped: Limit | None = None
    deadline, killed = time.monotonic() + Local.slack_s / 2, False

    def kill() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # it has not been reaped, so the number is still its own

    try:
        with contextlib.suppress(BrokenPipeError):
            while job:
                job = job[process.stdin.write(job) :]
        with selectors.PollSelector() as selector:
            for pipe, data in outputs.items():
                selector.register(pipe, selectors.EVENT_READ, data)
            while selector.get_map() and not (killed and time.monotonic() > deadline):
                for key, _ in selector.select(_POLL_S):
                    if not (chunk := os.read(key.fd, 1 << 16)):
                        selector.unregister(key.fd)
                    elif not (stopped or killed or key.data) and key.fileobj is process.stdout:
                        deadline = time.monotonic() + program.seconds  # the sandbox's own start is not counted
                    key.data.extend(chunk if len(key.data) <= program.output_bytes + 1 else b"")
                if not stopped and sum(map(len, outputs.values())) > program.output_bytes + 1:
                    stopped = "output"
                elif not killed and (time.monotonic() > deadline or stop.is_set()):
                    stopped = stopped or "time"
                if not killed and (stopped or os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                    kill()
                    deadline, killed = time.monotonic() + 2, True
    finally:
        if not killed and not outputs[process.stdout]:
            kill()
    return outputs[process.stdout], outputs[process.stderr], stopped


@functools.cache
def _warden_source() -> str:
    return Path(init.__file__).read_text()


def _bubblewrap(program: Program) -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise ServiceError("bwrap is not on the PATH")
    words = [bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--as-pid-1", "--cap-drop", "ALL"]
    words += ["--uid", "65534", "--gid", "65534", "--hostname", "sandbox", *_newer_options(bwrap)]
    words += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        words += ["--size", str(program.memory_mb << 17), "--tmpfs", folder]
    libraries = [sysconfig.get_path("stdlib"), *_PACKAGES]
    if sys.base_prefix not in ("/", "/usr"):
        libraries.insert(0, os.path.join(sys.base_prefix, sys.platlibdir))
    for path in dict.fromkeys([*_SYSTEM, *libraries, _PYTHON]):
        words += ["--ro-bind-try", path, path]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


@functools.cache
def _newer_options(bwrap: str) -> list[str]:
    known = subprocess.run([bwrap, "--help"], capture_output=True, text=True, check=False).stdout
    if "--size" not in known:
        raise ServiceError(f"{bwrap} is older than 0.7, and cannot limit a program's files")
    return ["--disable-userns"] if "--disable-userns" in known else []
