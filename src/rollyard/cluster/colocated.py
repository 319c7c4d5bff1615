"""These functions run a vLLM worker inside a trainer's actor. `__ray_call__` passes each the actor, which is unused."""

import gc
import os
import random
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

from rollyard.errors import SetupError

_worker: Any = None


def rendezvous_address(_actor: object) -> str:
    """Return an address for the workers' process group. It is used only if the trainer has no group yet."""
    import ray

    with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"


def init_worker(actor: object, rank: int, config: Any, env: dict[str, str], address: str, total_actors: int) -> None:
    """Start the worker. vLLM derives its groups from the trainer's, if any, so all replicas must then start at once."""
    global _worker
    shutdown_worker(actor)
    os.environ.update(env)
    import torch
    import torch.distributed as dist
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    parallel = config.parallel_config
    world_rank = rank
    if dist.is_initialized():
        world_rank, size = dist.get_rank(), dist.get_world_size()
        if size not in (total_actors, parallel.world_size) or world_rank % parallel.world_size != rank:
            raise SetupError(
                f"the executor must be all {size} actors of the trainer's group, in the order of its ranks"
            )
    # As under vLLM's Ray executor, a worker uses the device that it is given, and may not see the other ranks' GPUs.
    parallel.distributed_executor_backend = "ray"
    parallel.disable_custom_all_reduce = True
    parallel.assigned_physical_gpu_ids = None
    kwargs = {"vllm_config": config, "distributed_init_method": address, "is_driver_worker": rank == 0}
    kwargs |= {"rank": world_rank, "local_rank": torch.cuda.current_device() if torch.cuda.is_available() else 0}
    python_rng, numpy_rng = random.getstate(), np.random.get_state()  # the trainer's, which vLLM would reseed
    _worker = WorkerWrapperBase(rpc_rank=0, global_rank=rank)
    try:
        _worker.init_worker([kwargs])
        _worker.init_device()
        _worker.load_model()
    finally:
        random.setstate(python_rng)
        np.random.set_state(numpy_rng)
    from vllm.platforms import current_platform

    current_platform.update_block_size_for_backend(config)


def shutdown_worker(_actor: object) -> None:
    """Free the worker. Its process groups stay, so that one replica can restart without the others."""
    global _worker
    worker, _worker = _worker, None
    if worker is not None and "worker" in vars(worker):
        worker.shutdown()
        del worker
        gc.collect()


def call_worker(_actor: object, method: str | Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from vllm.v1.serial_utils import run_method

    return _resolve_async_output(run_method(_current_worker(), method, args, kwargs))


def execute_step(_actor: object, scheduler_output: Any, grammar_output: Any) -> Any:
    worker = _current_worker()
    output = worker.execute_model(scheduler_output)
    output = _resolve_async_output(worker.sample_tokens(grammar_output) if output is None else output)
    return None if worker.global_rank else output


def _current_worker() -> Any:
    """Return the worker, and make its device current. That is set for each thread, and an actor may have several."""
    from vllm.platforms import current_platform

    if _worker is None:
        raise SetupError("this actor has no worker of vLLM's: it has been restarted")
    current_platform.set_device(_worker.device)
    return _worker


def _resolve_async_output(output: Any) -> Any:
    return output.get_output() if hasattr(output, "get_output") else output
