"""Where replicas run. This file has the interface, and this machine."""

import contextlib
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rollyard.cluster.engine_process import EngineProcess
from rollyard.cluster.launch import Launch
from rollyard.errors import RollyardError, SetupError


class Lost(RollyardError):
    """A keeper is gone, or its node."""


@dataclass(slots=True)
class ReplicaPlacement:
    """What one replica holds: a keeper on each of its nodes."""

    keepers: list[EngineProcess]
    env: dict[str, str] = field(default_factory=dict)
    release: Callable[[], None] = lambda: None


class Launcher(Protocol):
    has_gpus: bool
    host: str | None  # None if each node has its own

    def claim(self, number: int, waiting: Callable[[str], None]) -> ReplicaPlacement:
        """It blocks, and calls `waiting` with the reason meanwhile, which raises if it is to give up."""


class LocalLauncher:
    host: str | None

    def __init__(self, launch: Launch) -> None:
        self._launch, self.host = launch, launch.host
        self._gpus = [] if launch.options.get("device") == "cpu" else visible_gpus()
        self.has_gpus = bool(self._gpus)
        if self._gpus and len(self._gpus) < (needed := len(launch.roles) * launch.gpus):
            raise SetupError(
                f"{len(launch.roles)} replicas of {launch.gpus} need {needed} GPUs, and this machine shows "
                f"{len(self._gpus)}: lower --replicas or --tp, or use more machines with --ray"
            )

    def claim(self, number: int, waiting: Callable[[str], None]) -> ReplicaPlacement:
        launch = self._launch
        env = {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus[number * launch.gpus : (number + 1) * launch.gpus])}
        threads = max(len(os.sched_getaffinity(0)) // (len(launch.roles) * launch.gpus), 1)
        defaults = {} if self._gpus else {"OMP_NUM_THREADS": str(threads)}
        return ReplicaPlacement([EngineProcess(f"replica {number}", launch.logs, env, defaults)])


def visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for part in chosen.split(",") if (name := part.strip()) not in ("", "-1")]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        asked = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(asked, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    return []
