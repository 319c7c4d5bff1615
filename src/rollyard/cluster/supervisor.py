"""Starts a pool, and starts again what ends. Each replica has a thread, as every step of it blocks."""

import contextlib
import logging
import os
import threading
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from rollyard.cluster.commands import command
from rollyard.cluster.launch import Launch
from rollyard.cluster.launcher import Launcher, LocalLauncher, Lost, ReplicaPlacement
from rollyard.errors import InputError, RollyardError, SetupError, describe
from rollyard.types import Role

log = logging.getLogger("rollyard")
START_S = 3600.0  # a large model has to be downloaded and compiled
ROOM_S = 600.0  # for an autoscaler to bring nodes
PROGRESS_S, WATCH_S = 10.0, 0.25
FAILED_STARTS = 5
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class _Closed(Exception):
    pass


@dataclass(slots=True)
class _Berth:
    number: int
    role: Role
    url: str | None = None  # from when it was first ready in its place
    ready: bool = False
    doing: str = "is being placed"
    place: ReplicaPlacement | None = None

    @property
    def entry(self) -> str:
        return f"{self.role}=" * (self.role != "both") + str(self.url)


class Supervisor:
    """It keeps the replicas' URLs in the file `endpoints`, which a yard follows."""

    def __init__(self, launch: Launch, endpoints: Path) -> None:
        self._launch, self._endpoints = launch, endpoints
        self._berths = [_Berth(number, role) for number, role in enumerate(launch.roles)]
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._threads: list[threading.Thread] = []
        self._fault: RollyardError | None = None
        self.start_s: float | None = None  # how long the whole pool took

    @property
    def urls(self) -> list[str]:
        return [launcher.entry for launcher in self._berths if launcher.url]

    @property
    def has_given_up(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def start(self) -> None:
        """It blocks until all are ready, or one has failed. `close` must follow, and may come from another thread."""
        self._publish()
        began = said = time.monotonic()
        self._site = self._find_site()
        with self._lock:
            for launcher in () if self._closed.is_set() else self._berths:
                self._threads.append(thread := threading.Thread(target=self._keep, args=[launcher], daemon=True))
                thread.start()
        while waiting := [launcher for launcher in self._berths if not launcher.ready]:
            if self._fault or self._closed.wait(0.05):
                raise self._fault or SetupError("the launch was stopped")
            if time.monotonic() - said > PROGRESS_S:
                said, count, first = time.monotonic(), len(self._berths), waiting[0]
                text = "%d of %d replicas are ready after %.0f s; replica %d %s"
                log.info(text, count - len(waiting), count, said - began, first.number, self._masked(first.doing))
        self.start_s = time.monotonic() - began
        self._publish()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        for thread in self._threads:
            thread.join()
        with contextlib.suppress(OSError):
            self._endpoints.unlink()

    def _find_site(self) -> Launcher:
        if not self._launch.ray:
            return LocalLauncher(self._launch)
        from rollyard.cluster.ray_launcher import RayLauncher

        return RayLauncher(self._launch)

    def _keep(self, launcher: _Berth) -> None:
        failures = 0
        try:
            while failures < FAILED_STARTS:
                fault, lost = self._run(launcher)
                if self.start_s is None:
                    self._fault = self._fault or SetupError(fault)
                    return
                failures, launcher.ready = 0 if launcher.ready or lost else failures + 1, False
                log.warning("%s", fault)
                self._clear(launcher, lost)
                self._wait(2.0**failures - 1)
            log.warning("replica %d has failed to start %d times in a row, and is given up", launcher.number, failures)
        except _Closed:
            pass
        finally:
            self._clear(launcher, True)

    def _run(self, launcher: _Berth) -> tuple[str, bool]:
        """Until it ends. Returns what to say of that, and whether its place is lost."""
        name = f"replica {launcher.number}"
        try:
            place = launcher.place = launcher.place or self._site.claim(launcher.number, self._waiting(launcher))
            url, began = self._begin(launcher, place), time.monotonic()
            while True:
                for keeper in place.keepers:
                    if how := keeper.ended():
                        what = f"at {url} has ended ({how}), and is started again" if launcher.ready else None
                        return self._masked(f"{name} {what or f'did not start ({how})'}. {keeper.account()}"), False
                if not launcher.ready and _answers(url):
                    launcher.url, launcher.ready = url, True
                    log.info("%s is ready at %s after %.0f s", name, url, time.monotonic() - began)
                    self._publish()
                elif not launcher.ready:
                    launcher.doing = f"is starting: {place.keepers[0].last_line()[-160:]}".removesuffix(": ")
                    if time.monotonic() - began > START_S:
                        return self._masked(f"{name} was not ready in {START_S:g} s. {keeper.account()}"), False
                self._wait(WATCH_S * (4 if launcher.ready and self._launch.ray else 1))
        except Lost as error:
            return f"{name} is lost, and needs another place: {error}", True
        except _Closed:
            raise
        except Exception as error:
            return describe(error), False

    def _begin(self, launcher: _Berth, place: ReplicaPlacement) -> str:
        launch, site = self._launch, self._site
        port = launch.port and launch.port + launcher.number
        spots = [keeper.spot(site.host, port, site.has_gpus) for keeper in place.keepers]
        for node, keeper in enumerate(place.keepers):
            made = command(launch, launcher.role, spots, node)
            made.env |= place.env
            keeper.start(made)
        host = os.uname().nodename if spots[0].host in ("0.0.0.0", "::") else spots[0].host
        return str(URL.build(scheme="http", host=host, port=spots[0].port))

    def _clear(self, launcher: _Berth, leave: bool) -> None:
        for keeper in launcher.place.keepers if launcher.place else ():
            with contextlib.suppress(RollyardError):
                keeper.close() if leave else keeper.stop()
        if leave and launcher.place:
            launcher.place.release()
            launcher.place = launcher.url = None
            with contextlib.suppress(InputError):
                self._publish()

    def _waiting(self, launcher: _Berth) -> Callable[[str], None]:
        began = time.monotonic()

        def waiting(reason: str) -> None:
            launcher.doing = reason
            self._wait(0)
            if self.start_s is None and time.monotonic() - began > ROOM_S:
                raise SetupError(f"after {ROOM_S:g} s, replica {launcher.number} still {reason}")

        return waiting

    def _wait(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise _Closed

    def _publish(self) -> None:
        """Empty until the whole pool is ready, so that a run which waits for it starts with all."""
        with self._lock:
            if not self._closed.is_set():
                draft = self._endpoints.with_name(f".{self._endpoints.name}.{os.getpid()}")
                try:
                    draft.write_text("".join(f"{url}\n" for url in self.urls if self.start_s is not None))
                    draft.replace(self._endpoints)
                except OSError as error:
                    raise InputError(f"{self._endpoints} cannot be written: {error.strerror}") from error

    def _masked(self, text: str) -> str:
        for name in ("api_key", "admin_key"):
            text = text.replace(key, "***") if (key := str(self._launch.options.get(name) or "")) else text
        return text


def _answers(url: str) -> bool:
    with contextlib.suppress(Exception), _direct.open(f"{url}/health", timeout=5):
        return True
    return False
