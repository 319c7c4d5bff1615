"""A launcher decides where each replica runs. This module has the interface, and the launcher for this machine."""

import contextlib
import os
import subprocess
from collections.abc import Callable
from typing import NamedTuple, Protocol

from rollyard.cluster.engine_process import EngineProcess
from rollyard.cluster.launch import Launch
from rollyard.errors import RollyardError, SetupError


class PlacementLost(RollyardError):
    """A replica's Ray actor or node is gone, so the replica must be placed again."""


class ReplicaPlacement(NamedTuple):
    processes: list[EngineProcess]  # one for each of the replica's nodes
    release: Callable[[], None] = lambda: None  # it frees the replica's resources


class Launcher(Protocol):
    has_gpus: bool

    def place(self, index: int, on_wait: Callable[[str], None]) -> ReplicaPlacement:
        """Block until the replica has its resources. Meanwhile, call `on_wait(reason)`, which may raise to give up."""


class LocalLauncher:
    """This launcher divides the machine's GPUs, or else its cores, among the replicas."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._gpus = [] if launch.options.get("device") == "cpu" else _visible_gpus()
        self.has_gpus = bool(self._gpus)
        if self._gpus and len(self._gpus) < (needed := len(launch.roles) * launch.gpus):
            raise SetupError(
                f"{len(launch.roles)} replicas of {launch.gpus} need {needed} GPUs, and this machine shows "
                f"{len(self._gpus)}: lower --replicas or --tp, or use more machines with --ray"
            )

    def place(self, index: int, on_wait: Callable[[str], None]) -> ReplicaPlacement:
        launch = self._launch
        env = {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus[index * launch.gpus : (index + 1) * launch.gpus])}
        threads = max(len(os.sched_getaffinity(0)) // (len(launch.roles) * launch.gpus), 1)
        default_env = {} if self._gpus else {"OMP_NUM_THREADS": str(threads)}
        return ReplicaPlacement([EngineProcess(f"replica {index}", launch.logs, env, default_env)])


def _visible_gpus() -> list[str]:
    if (devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for part in devices.split(",") if (name := part.strip()) not in ("", "-1")]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        argv = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    return []
