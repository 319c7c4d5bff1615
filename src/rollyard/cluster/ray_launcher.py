"""Replicas on Ray: a placement group for each, and a keeper in an actor on each of its nodes."""

import base64
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, cast

from rollyard.cluster.connect import connect
from rollyard.cluster.engine_process import EngineProcess
from rollyard.cluster.launch import Launch
from rollyard.cluster.launcher import Lost, ReplicaPlacement
from rollyard.errors import RollyardError, SetupError

CALL_S = 120.0
WORKERS = "ROLLYARD_WORKERS"  # for an executor: its placement group or its actors


class _Remote:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        errors = self._ray.exceptions
        try:
            if not self._ray.is_initialized():
                raise Lost("Ray has been shut down")
            return self._ray.get(getattr(self._actor, name).remote(*arguments), timeout=CALL_S)
        except errors.RayTaskError as error:
            raise error.cause if isinstance(error.cause, RollyardError) else SetupError(str(error)) from None
        except errors.RayError as error:
            raise Lost(f"its actor or its node is gone ({type(error).__name__})") from error


class RayLauncher:
    host: str | None = None

    def __init__(self, launch: Launch) -> None:
        assert launch.ray
        self._launch, self._ray = launch, connect(launch.ray)
        most = max(int(node["Resources"].get("GPU", 0)) for node in self._ray.nodes() if node["Alive"])
        self.has_gpus = bool(most) and launch.options.get("device") != "cpu"
        if launch.executor == "ray" and not most:
            raise SetupError("vLLM's Ray executor needs GPUs, and Ray has none")
        fewest = math.ceil(launch.gpus / most) if self.has_gpus else 1
        self._nodes = launch.nodes or next(n for n in range(fewest, launch.gpus + 1) if not launch.gpus % n)

    def claim(self, number: int, waiting: Callable[[str], None]) -> ReplicaPlacement:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        launch, ray = self._launch, self._ray
        if launch.executor == "actors":
            return self._beside(number, waiting)
        gpus = launch.gpus // self._nodes if self.has_gpus else 0
        if launch.executor == "ray":  # vLLM puts a worker in each bundle
            bundles, strategy, gpus = [{"GPU": 1, "CPU": 1}] + [{"GPU": 1}] * (launch.gpus - 1), "PACK", 0
        else:
            bundles, strategy = [{"CPU": 1} | ({"GPU": gpus} if gpus else {})] * self._nodes, "STRICT_SPREAD"
        group = ray.util.placement_group(bundles, strategy)
        try:
            while not group.wait(0.5):
                free = ray.available_resources()
                needs = " and ".join(f"{sum(b.get(kind, 0) for b in bundles)} {kind}s" for kind in sorted(bundles[0]))
                has = f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs"
                waiting(f"waits for {needs} on {self._nodes} node{'s' * (self._nodes > 1)}, and Ray has {has} free")
        except BaseException:
            ray.util.remove_placement_group(group)
            raise
        count = 1 if launch.executor == "ray" else self._nodes
        seats = [
            {"num_cpus": 1, "num_gpus": gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}
            for bundle in range(count)
        ]
        return self._place(number, seats, group if launch.executor == "ray" else None, group)

    def _beside(self, number: int, waiting: Callable[[str], None]) -> ReplicaPlacement:
        """The server runs on its first actor's node, and reserves nothing."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray, tp = self._ray, self._launch.tp
        actors = self._launch.actors[number * tp : (number + 1) * tp]
        asked = [actor.__ray_call__.remote(_node) for actor in actors]
        while ray.wait(asked, num_returns=tp, timeout=0.5)[1]:
            waiting("waits for the trainer's actors, which are busy")
        try:
            node = ray.get(asked)[0]
        except ray.exceptions.RayError as error:
            raise SetupError(f"an actor of replica {number} does not answer: {error}") from error
        seat = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
        return self._place(number, [seat], (actors, len(self._launch.actors)), None)

    def _place(self, number: int, seats: list[dict[str, Any]], workers: Any, group: Any) -> ReplicaPlacement:
        ray, env = self._ray, {}
        names = [f"replica {number}" + f" node {node}" * (len(seats) > 1) for node in range(len(seats))]
        actors = [
            ray.remote(EngineProcess).options(**seat).remote(name, self._launch.logs, {}, {})
            for name, seat in zip(names, seats, strict=True)
        ]
        if workers is not None:
            context = ray.get_runtime_context()
            env = {"RAY_ADDRESS": context.gcs_address, "RAY_NAMESPACE": context.namespace}
            env[WORKERS] = base64.b64encode(ray.cloudpickle.dumps(workers)).decode()

        def release() -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                for actor in actors if ray.is_initialized() else ():
                    ray.kill(actor)
                if group and ray.is_initialized():
                    ray.util.remove_placement_group(group)

        return ReplicaPlacement([cast(EngineProcess, _Remote(ray, actor)) for actor in actors], env, release)


def _node(_: object) -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


def given_workers() -> Any:
    """In an engine's process: connect, and return what `claim` has left for its executor."""
    import os

    ray = connect(os.environ["RAY_ADDRESS"])
    return ray.cloudpickle.loads(base64.b64decode(os.environ[WORKERS]))
