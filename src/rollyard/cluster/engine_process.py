"""One engine process on the node that this runs on: its ports, its log and its end."""

import os
import random
import re
import socket
import sys
import tempfile
from pathlib import Path

from rollyard.cluster.commands import Command, Spot
from rollyard.errors import SetupError
from rollyard.process.group import ProcessGroup

# Below the ports that the kernel hands out and above Ray's, as an engine binds its own only after it has loaded.
PORTS = range(20_000, 32_000)
GRACE_S = 10.0
SHOWN_LINES, READ_BYTES = 25, 1 << 18
_CAUSE = re.compile(r"\w(Error|Exception): |\berror: ")
_given: set[int] = set()


class EngineProcess:
    """On Ray it is an actor."""

    def __init__(self, name: str, logs: str | None, env: dict[str, str], defaults: dict[str, str]) -> None:
        self._name, self._logs, self._env, self._defaults = name, logs, env, defaults
        self._spot: Spot | None = None
        self._process: ProcessGroup | None = None
        self._log: Path | None = None
        self._kept, self._from = bool(logs), 0

    def spot(self, host: str | None, port: int | None, has_gpus: bool) -> Spot:
        """The same each time, unless somebody has taken the port. Without a host, it is Ray's for this node."""
        if host is None:
            import ray

            host = ray.util.get_node_ip_address()
        if port and (fault := _cannot_bind(host, port)):
            raise SetupError(f"{self._name} cannot listen on {host}:{port}: {fault}")
        if not port:
            port = self._spot.port if self._spot and not _cannot_bind(host, self._spot.port) else _free_port(host)
        self._spot = Spot(host, port, (_free_port(host), _free_port(host)), sys.executable, has_gpus)
        return self._spot

    def start(self, command: Command) -> None:
        env = command.defaults | self._defaults | os.environ | self._env | {"PYTHONUNBUFFERED": "1"} | command.env
        try:
            if self._log is None and self._logs:
                (folder := Path(self._logs).expanduser()).mkdir(parents=True, exist_ok=True)
                self._log = folder / f"{self._name.replace(' ', '-')}.log"
            elif self._log is None:
                handle, path = tempfile.mkstemp(".log", f"rollyard-{self._name.replace(' ', '-')}-")
                os.close(handle)
                self._log = Path(path)
            with open(self._log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
                self._from, set_env = log.tell(), {name: value for name, value in env.items() if value is not None}
                self._process = ProcessGroup(command.words, env=set_env, stdout=log, stderr=log)
        except OSError as error:
            raise SetupError(f"{self._name} cannot be started: {error}") from error

    def ended(self) -> str | None:
        return self._process.ended() if self._process else None

    def last_line(self) -> str:
        return "".join(self._lines()[-1:])

    def account(self) -> str:
        """The end of its log, which is then kept. The first error often stands far above a later traceback."""
        lines, self._kept = self._lines(), True
        causes = list(dict.fromkeys(filter(_CAUSE.search, lines[:-SHOWN_LINES])))[:5]
        shown = [*causes, *["..."] * (len(lines) > SHOWN_LINES), *lines[-SHOWN_LINES:]]
        return "\n".join([f"From {self._log}:", *(f"  | {line[:400]}" for line in shown)])

    def stop(self, gently: bool = False) -> None:
        process, self._process = self._process, None
        if process:
            process.stop(GRACE_S if gently else 0)

    def close(self) -> None:
        self.stop(gently=True)
        if self._log and not self._kept:
            self._log.unlink(missing_ok=True)

    def _lines(self) -> list[str]:
        try:
            with open(self._log or "", "rb") as log:
                log.seek(max(self._from, log.seek(0, os.SEEK_END) - READ_BYTES))
                text = log.read().decode(errors="replace")
        except OSError:
            return []
        plain = re.sub(r"\x1b\[[\d;]*[A-Za-z]|[\x00-\x08\x0e-\x1f]", "", text)
        return [line.rstrip() for line in plain.splitlines() if line.strip()]


def _cannot_bind(host: str, port: int) -> str | None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return None


def _free_port(host: str) -> int:
    if len(_given) > len(PORTS) // 2:
        _given.clear()
    fault = None
    for port in random.SystemRandom().sample(PORTS, 200):  # a trainer may have seeded the usual generator
        if port not in _given and not (fault := _cannot_bind(host, port)):
            _given.add(port)
            return port
    raise SetupError(f"no port can be opened on {host}: {fault}")
