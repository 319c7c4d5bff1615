"""A subprocess that the kernel ends, together with all that it started, when this process ends in any way."""

import contextlib
import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

_pipes: set[int] = set()  # our ends of the pipes that keep the groups alive


def _close_pipes() -> None:
    """Keep a forked child, such as a data loader's, from holding the groups alive after we have ended."""
    while _pipes:
        os.close(_pipes.pop())


os.register_at_fork(after_in_child=_close_pipes)


class ProcessGroup:
    """A subprocess that leads its own session, so that Ctrl-C does not reach it.

    It holds one end of a pipe. When our end closes, the kernel sends `orphan_signal` to its whole group.
    """

    def __init__(
        self, command: Sequence[str], pass_fds: Sequence[int] = (), orphan_signal: int = signal.SIGKILL, **options: Any
    ) -> None:
        theirs, self._pipe = os.pipe()
        _pipes.add(self._pipe)
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs, *pass_fds], start_new_session=True, **options
            )
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, orphan_signal)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            self._close_pipe()
            raise
        finally:
            os.close(theirs)
        self.pid = self._process.pid

    def poll(self) -> int | None:
        """Return the exit code as `Popen.poll` does, but do not reap the process, so its group's id stays reserved."""
        if self._process.returncode is None:
            try:
                status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:  # the program has reaped it
                return self._process.poll()
            if status:
                return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
        return self._process.returncode

    def ended(self) -> str | None:
        """Say how the process ended, or return None while it runs."""
        if (code := self.poll()) is None:
            return None
        return f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def stop(self, grace_s: float = 0.0) -> None:
        """End the group, with SIGTERM first if there is a grace period. This blocks until the process is gone."""
        if grace_s and not self.ended():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, signal.SIGTERM)
            deadline = time.monotonic() + grace_s
            while not self.ended() and time.monotonic() < deadline:
                time.sleep(0.02)
        self.kill()
        self._process.wait()
        self._close_pipe()

    def _close_pipe(self) -> None:
        pipe, self._pipe = self._pipe, -1
        if pipe in _pipes:
            _pipes.remove(pipe)
            os.close(pipe)
