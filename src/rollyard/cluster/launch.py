"""This module describes a pool to launch, and refuses an impossible one before anything starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollyard.errors import InputError, check_positive
from rollyard.types import Role

BACKENDS = ("vllm", "sglang", "local")
CLIENT_OPTIONS = ("api_key", "admin_key", "seeds", "experts_per_token")  # engine options that are not server flags
# Each of these flags of ours sets the engine options beside it, so the user may not give those.
_RESERVED_OPTIONS = {
    "tp": ("tensor_parallel_size", "tp_size", "tp"),
    "nodes": ("nnodes", "node_rank"),
    "executor": ("distributed_executor_backend",),
    "host": ("host",),
    "port": ("port",),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """A launch config says which replicas to start, and where. Its fields are the flags of `rollyard up`."""

    model: str
    backend: str
    replicas: int
    tp: int = 1
    prefill: int = 0  # additional replicas, which only prefill
    nodes: int | None = None  # that each replica spans
    ray: str | None = None
    executor: str = "mp"  # or "ray", or "actors"
    actors: Sequence[Any] = ()  # the trainer's, for the executor "actors"
    options: Mapping[str, Any] = field(default_factory=dict)
    host: str = "127.0.0.1"
    port: int | None = None  # the first replica's
    logs: str | None = None

    @classmethod
    def of(
        cls, model: str | None, backend: str | None, replicas: int | None, executor: Any, ray: str | None, **rest: Any
    ) -> "Launch":
        """Build a launch config from the user's settings. `executor` is a name, or a list of the trainer's actors."""
        if not model:
            raise InputError("there is nothing to launch: pass --model")
        if isinstance(executor, list | tuple) and executor and all(hasattr(each, "__ray_call__") for each in executor):
            check_positive("tp", rest["tp"], whole=True)
            replicas = replicas or max(len(executor) // rest["tp"], 1)
            ray = ray or "auto"
            rest |= {"executor": "actors", "actors": tuple(executor)}
        elif executor is None or (isinstance(executor, str) and executor in ("mp", "ray")):
            rest["executor"] = executor or "mp"
        else:
            raise InputError(f"the executor is mp, ray or a list of Ray actors, not {executor!r:.80}")
        replicas = 1 if replicas is None else replicas
        return cls(model=model, backend=backend or "local", replicas=replicas, ray=ray, **rest)

    def __post_init__(self) -> None:
        nodes = 1 if self.nodes is None else self.nodes
        counts = {"replicas": self.replicas, "tp": self.tp, "prefill": self.prefill or 1, "nodes": nodes}
        for name, value in counts.items():
            check_positive(name, value, whole=True)
        if self.backend not in BACKENDS:
            raise InputError(f"rollyard launches {', '.join(BACKENDS)}, not {self.backend!r}")
        for flag, names in _RESERVED_OPTIONS.items():
            if given := [name for name in names if name in self.options]:
                raise InputError(f"the engine option {given[0]} is rollyard's to set: use --{flag}")
        gpus = self.gpus
        if self.backend == "local" and (gpus > 1 or self.prefill or nodes > 1):
            raise InputError("the local back end has one device for each replica, and no prefill replicas")
        if self.executor != "mp" and self.backend != "vllm":
            raise InputError("only vLLM has other executors: pass --backend vllm")
        if (nodes > 1 or self.executor == "ray") and not self.ray:
            raise InputError("several nodes, and the executor ray, need --ray")
        if gpus % nodes:
            raise InputError(f"a replica's {gpus} GPUs cannot be divided among {nodes} nodes")
        if self.executor != "mp" and self.nodes:
            raise InputError("an executor places its own workers: leave out --nodes")
        if self.executor == "actors" and len(self.actors) != self.replicas * self.tp:
            raise InputError(f"{self.replicas} replicas with tp={self.tp} cannot use {len(self.actors)} actors")
        if self.executor == "actors" and (self.prefill or gpus != self.tp):
            raise InputError("on a trainer's actors, replicas are only tensor parallel, and none is for prefill")
        if (self.port or 0) + len(self.roles) > 65536:
            raise InputError("the last replica's port would be over 65535")

    @property
    def roles(self) -> list[Role]:
        decoders: list[Role] = ["decode" if self.prefill else "both"] * self.replicas
        prefillers: list[Role] = ["prefill"] * self.prefill
        return decoders + prefillers

    @property
    def gpus(self) -> int:
        """Count the GPUs of one replica."""
        count = self.tp
        for names in (("pipeline_parallel_size", "pp_size"), ("data_parallel_size", "dp_size")):
            size = next((self.options[name] for name in names if name in self.options), 1)
            check_positive(names[0], size, whole=True)
            # SGLang's data-parallel attention is within the tensor-parallel group.
            count *= 1 if "dp_size" in names and self.options.get("enable_dp_attention") else size
        return count
