"""A vLLM worker inside a trainer's actor. Ray calls each function with that actor first, which none touches."""

import gc
import os
import random
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

from rollyard.errors import SetupError

_worker: Any = None


def meeting(_: object) -> str:
    """Where a replica's workers meet, unless the trainer has a process group already."""
    import ray

    with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"


def move_in(actor: object, rank: int, config: Any, env: dict[str, str], address: str, actors: int) -> None:
    """vLLM cuts its groups out of an existing default group, so all replicas then start together, and in rank order."""
    global _worker
    move_out(actor)
    os.environ.update(env)
    import torch
    import torch.distributed as dist
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    parallel, world_rank = config.parallel_config, rank
    if dist.is_initialized():
        world_rank, size = dist.get_rank(), dist.get_world_size()
        if size not in (actors, parallel.world_size) or world_rank % parallel.world_size != rank:
            raise SetupError(
                f"the executor must be all {size} actors of the trainer's group, in the order of its ranks"
            )
    # As under vLLM's Ray executor, a worker takes the device that it is told. It may not see its neighbours'.
    parallel.distributed_executor_backend, parallel.disable_custom_all_reduce = "ray", True
    parallel.assigned_physical_gpu_ids = None
    on_gpu = torch.cuda.is_available()
    settings = {"vllm_config": config, "distributed_init_method": address, "is_driver_worker": rank == 0}
    settings |= {"rank": world_rank, "local_rank": torch.cuda.current_device() if on_gpu else 0}
    states = random.getstate(), np.random.get_state()
    _worker = WorkerWrapperBase(rpc_rank=0, global_rank=rank)
    try:
        _worker.init_worker([settings])
        _worker.init_device()
        _worker.load_model()
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    from vllm.platforms import current_platform

    current_platform.update_block_size_for_backend(config)


def move_out(_: object) -> None:
    """Its process groups stay, so that one replica can start again without the others."""
    global _worker
    worker, _worker = _worker, None
    if worker is not None and "worker" in vars(worker):
        worker.shutdown()
        del worker
        gc.collect()


def call(_: object, method: str | Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from vllm.v1.serial_utils import run_method

    return _whole(run_method(_on_its_device(), method, args, kwargs))


def step(_: object, scheduled: Any, grammar: Any) -> Any:
    worker = _on_its_device()
    output = worker.execute_model(scheduled)
    output = _whole(worker.sample_tokens(grammar) if output is None else output)
    return None if worker.global_rank else output


def _on_its_device() -> Any:
    """The device is set for each thread, and an actor may have several."""
    from vllm.platforms import current_platform

    if _worker is None:
        raise SetupError("this actor has no worker of vLLM's: it has been restarted")
    current_platform.set_device(_worker.device)
    return _worker


def _whole(output: Any) -> Any:
    return output.get_output() if hasattr(output, "get_output") else output
