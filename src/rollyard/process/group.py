"""Processes that the kernel kills, with all that they start, when this process ends in any way."""

import contextlib
import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

_held: set[int] = set()


def _let_go() -> None:
    """A forked child, such as a data loader's, must not keep them alive."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go)


class ProcessGroup:
    """It leads a process group, and holds one end of a pipe that is set to kill that group when our end closes."""

    def __init__(self, command: Sequence[str], pass_fds: Sequence[int] = (), **options: Any) -> None:
        theirs, self._ours = os.pipe()
        _held.add(self._ours)
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs, *pass_fds], start_new_session=True, **options
            )
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            self._cut()
            raise
        finally:
            os.close(theirs)
        self.pid = self._process.pid

    def ended(self) -> str | None:
        """How, if it has. It is not reaped yet, so no other process can get its group's number."""
        code = self._process.returncode
        if code is None:
            try:
                if not (found := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                    return None
            except ChildProcessError:
                return "an unknown status"
            code = found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
        return f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    def stop(self, grace_s: float = 0.0) -> None:
        """It blocks until the process is gone."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if grace_s and not self.ended():
                    os.kill(self.pid, signal.SIGTERM)
                    end = time.monotonic() + grace_s
                    while not self.ended() and time.monotonic() < end:
                        time.sleep(0.02)
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            self._cut()

    def _cut(self) -> None:
        if self._ours in _held:
            _held.remove(self._ours)
            os.close(self._ours)
