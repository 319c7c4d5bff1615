"""This launcher runs replicas on Ray. Each gets a placement group, and an `EngineProcess` actor on each node."""

import base64
import contextlib
import functools
import logging
import math
import os
import threading
from collections.abc import Callable
from typing import Any, cast

from rollyard.cluster.launch import Launch
from rollyard.cluster.launcher import EngineProcess, PlacementLost, ReplicaPlacement
from rollyard.errors import RollyardError, SetupError, describe, require

_lock = threading.Lock()
CALL_TIMEOUT_S = 120.0
WORKERS_VARIABLE = "ROLLYARD_WORKERS"  # it passes a placement group, or the trainer's actors, to our vLLM executors


def connect(address: str) -> Any:
    """Block until Ray is connected, and return its module. An existing connection is used, and none is ever closed."""
    ray = require("ray", "Running on Ray", "ray")
    with _lock:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR)
            except Exception as error:
                raise SetupError(f"Ray cannot be reached at {address!r}: {describe(error)}") from error
    return ray


class _ActorProxy:
    """This proxy gives an actor the blocking methods of its class, and turns Ray's errors into ours."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any) -> Any:
        if not self._ray.is_initialized():
            raise PlacementLost("Ray has been shut down")
        try:
            return self._ray.get(getattr(self._actor, name).remote(*args), timeout=CALL_TIMEOUT_S)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, RollyardError) else SetupError(str(error)) from None
        except self._ray.exceptions.RayError as error:
            raise PlacementLost(f"its actor or its node is gone ({type(error).__name__})") from error


class RayLauncher:
    def __init__(self, launch: Launch) -> None:
        assert launch.ray
        self._launch, self._ray = launch, connect(launch.ray)
        gpus_per_node = max(int(node["Resources"].get("GPU", 0)) for node in self._ray.nodes() if node["Alive"])
        self.has_gpus = bool(gpus_per_node) and launch.options.get("device") != "cpu"
        if launch.executor == "ray" and not gpus_per_node:
            raise SetupError("vLLM's Ray executor needs GPUs, and Ray has none")
        min_nodes = math.ceil(launch.gpus / gpus_per_node) if self.has_gpus else 1
        self._nodes = launch.nodes or next(n for n in range(min_nodes, launch.gpus + 1) if launch.gpus % n == 0)

    def place(self, index: int, on_wait: Callable[[str], None]) -> ReplicaPlacement:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        launch = self._launch
        if launch.executor == "actors":
            return self._place_with_trainer(index, on_wait)
        if launch.executor == "ray":  # vLLM puts a worker in each bundle, so the server itself takes no GPU
            group = self._reserve([{"GPU": 1, "CPU": 1}] + [{"GPU": 1}] * (launch.gpus - 1), "PACK", on_wait)
            server = {"num_cpus": 1, "num_gpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0)}
            return self._start_actors(index, [server], group=group, workers=group)
        gpus = launch.gpus // self._nodes if self.has_gpus else 0
        group = self._reserve([{"CPU": 1} | ({"GPU": gpus} if gpus else {})] * self._nodes, "STRICT_SPREAD", on_wait)
        strategies = [PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(self._nodes)]
        servers = [{"num_cpus": 1, "num_gpus": gpus, "scheduling_strategy": strategy} for strategy in strategies]
        return self._start_actors(index, servers, group=group, workers=None)

    def _reserve(self, bundles: list[dict[str, int]], strategy: str, on_wait: Callable[[str], None]) -> Any:
        needs = " and ".join(f"{sum(bundle.get(kind, 0) for bundle in bundles)} {kind}s" for kind in sorted(bundles[0]))
        needs += " on 1 node" if self._nodes == 1 else f" on {self._nodes} nodes"
        group = self._ray.util.placement_group(bundles, strategy)
        try:
            while not group.wait(0.5):
                free = self._ray.available_resources()
                cpus, gpus = free.get("CPU", 0), free.get("GPU", 0)
                on_wait(f"waits for {needs}, and Ray has {cpus:g} CPUs and {gpus:g} GPUs free")
        except BaseException:
            self._ray.util.remove_placement_group(group)
            raise
        return group

    def _place_with_trainer(self, index: int, on_wait: Callable[[str], None]) -> ReplicaPlacement:
        """Put the server on the node of the replica's first trainer actor. It reserves no resources."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray, tp = self._ray, self._launch.tp
        actors = self._launch.actors[index * tp : (index + 1) * tp]
        refs = [actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()) for actor in actors]
        while ray.wait(refs, num_returns=tp, timeout=0.5)[1]:
            on_wait("waits for the trainer's actors, which are busy")
        try:
            node_id = ray.get(refs)[0]
        except ray.exceptions.RayError as error:
            raise SetupError(f"an actor of replica {index} does not answer: {error}") from error
        server = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
        return self._start_actors(index, [server], group=None, workers=(actors, len(self._launch.actors)))

    def _start_actors(self, index: int, servers: list[dict[str, Any]], group: Any, workers: Any) -> ReplicaPlacement:
        """Start an actor with each of the Ray options in `servers`. `executor_workers` will return `workers`."""
        ray = self._ray
        env, actors = {}, []
        if workers is not None:
            context = ray.get_runtime_context()
            env = {"RAY_ADDRESS": context.gcs_address, "RAY_NAMESPACE": context.namespace}
            env[WORKERS_VARIABLE] = base64.b64encode(ray.cloudpickle.dumps(workers)).decode()
        for rank, options in enumerate(servers):
            name = f"replica {index} node {rank}" if len(servers) > 1 else f"replica {index}"
            actors.append(ray.remote(EngineProcess).options(**options).remote(name, self._launch.logs, env, {}))

        def release() -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                for actor in actors if ray.is_initialized() else ():
                    ray.kill(actor)
                if group and ray.is_initialized():
                    ray.util.remove_placement_group(group)

        return ReplicaPlacement([cast(EngineProcess, _ActorProxy(ray, actor)) for actor in actors], release)


def executor_workers() -> Any:
    """Connect an engine's process to Ray, and return the placement group or actors that its executor must use."""
    ray = connect(os.environ["RAY_ADDRESS"])
    return ray.cloudpickle.loads(base64.b64decode(os.environ[WORKERS_VARIABLE]))
