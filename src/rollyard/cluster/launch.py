"""What is to be launched, checked before anything starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollyard.errors import InputError
from rollyard.process.limits import check_positive
from rollyard.types import Role

BACKENDS = ("vllm", "sglang", "local")
CLIENT_OPTIONS = ("api_key", "admin_key", "seeds", "experts_per_token")
_OURS = {
    "tp": ("tensor_parallel_size", "tp_size", "tp"),
    "nodes": ("nnodes", "node_rank"),
    "executor": ("distributed_executor_backend",),
    "host": ("host",),
    "port": ("port",),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    model: str
    backend: str
    replicas: int
    tp: int = 1
    prefill: int = 0  # more replicas, which only compute contexts
    nodes: int | None = None  # for each replica
    ray: str | None = None
    executor: str = "mp"  # or "ray", or "actors"
    actors: Sequence[Any] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    host: str = "127.0.0.1"
    port: int | None = None  # the first replica's
    logs: str | None = None

    @classmethod
    def of(
        cls, model: str | None, backend: str | None, replicas: int | None, executor: Any, ray: str | None, **rest: Any
    ) -> "Launch":
        """`executor` is a name, or the trainer's actors."""
        if not model:
            raise InputError("there is nothing to launch: pass --model")
        if executor is None or isinstance(executor, str):
            if executor not in (None, "mp", "ray"):
                raise InputError(f"the executor is mp, ray or a list of Ray actors, not {executor!r}")
            rest |= {"executor": executor or "mp"}
        else:
            actors = tuple(executor) if isinstance(executor, list | tuple) else ()
            if not (actors and all(hasattr(actor, "__ray_call__") for actor in actors)):
                raise InputError(f"the executor is mp, ray or a list of Ray actors, not {str(executor)[:80]}")
            check_positive("tp", rest["tp"], whole=True)
            rest |= {"executor": "actors", "actors": actors}
            replicas, ray = replicas or max(len(actors) // rest["tp"], 1), ray or "auto"
        return cls(
            model=model, backend=backend or "local", replicas=1 if replicas is None else replicas, ray=ray, **rest
        )

    def __post_init__(self) -> None:
        counts = {"replicas": self.replicas, "tp": self.tp, "prefill": self.prefill or 1}
        for name, value in (counts | {"nodes": 1 if self.nodes is None else self.nodes}).items():
            check_positive(name, value, whole=True)
        if self.backend not in BACKENDS:
            raise InputError(f"rollyard launches {', '.join(BACKENDS)}, not {self.backend!r}")
        for flag, names in _OURS.items():
            if given := [name for name in names if name in self.options]:
                raise InputError(f"the engine option {given[0]} is rollyard's to set: use --{flag}")
        nodes, on_actors = self.nodes or 1, self.executor == "actors"
        rules = {
            "the local back end has one device for each replica, and no prefill replicas": (
                self.backend == "local" and (self.gpus > 1 or self.prefill or nodes > 1)
            ),
            "only vLLM has other executors: pass --backend vllm": self.executor != "mp" and self.backend != "vllm",
            "several nodes, and the executor ray, need --ray": (nodes > 1 or self.executor == "ray") and not self.ray,
            f"a replica's {self.gpus} GPUs cannot be divided among {nodes} nodes": self.gpus % nodes,
            "an executor places its own workers: leave out --nodes": self.executor != "mp" and self.nodes,
            f"{self.replicas} replicas with tp={self.tp} cannot use {len(self.actors)} actors": (
                on_actors and len(self.actors) != self.replicas * self.tp
            ),
            "on a trainer's actors, replicas are only tensor parallel, and none is for prefill": (
                on_actors and (self.prefill or self.gpus != self.tp)
            ),
            "the last replica's port would be over 65535": (self.port or 0) + len(self.roles) > 65536,
        }
        if broken := next((text for text, found in rules.items() if found), None):
            raise InputError(broken)

    @property
    def roles(self) -> list[Role]:
        decoders: list[Role] = ["decode" if self.prefill else "both"] * self.replicas
        prefillers: list[Role] = ["prefill"] * self.prefill
        return decoders + prefillers

    @property
    def gpus(self) -> int:
        """For each replica."""
        count = self.tp
        for names in (("pipeline_parallel_size", "pp_size"), ("data_parallel_size", "dp_size")):
            size = next((self.options[name] for name in names if name in self.options), 1)
            check_positive(names[0], size, whole=True)
            # SGLang's data-parallel attention is within the tensor-parallel group.
            count *= 1 if "dp_size" in names and self.options.get("enable_dp_attention") else size
        return count
