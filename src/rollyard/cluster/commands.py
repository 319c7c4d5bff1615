"""The command that starts one node's part of a replica, with the flags that RL needs. Pure."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollyard.cluster.launch import CLIENT_OPTIONS, Launch
from rollyard.types import Role

STREAM_INTERVAL = 16  # an event for each token costs the client seven times the CPU
_EXECUTORS = {
    "ray": "rollyard.cluster.placed_executor.PlacedExecutor",
    "actors": "rollyard.cluster.actor_executor.ActorExecutor",
}


class Spot(NamedTuple):
    """What a node offers to its part of a replica."""

    host: str
    port: int
    spare_ports: tuple[int, int]  # for its nodes to meet, and for KV transfers
    python: str
    has_gpus: bool


@dataclass(slots=True)
class Command:
    words: list[str]
    env: dict[str, str | None] = field(default_factory=dict)  # None takes a variable away
    defaults: dict[str, str] = field(default_factory=dict)  # of the environment


def command(launch: Launch, role: Role, spots: list[Spot], node: int) -> Command:
    """The user's options win over ours, and one that is None takes ours away."""
    python, options = launch.options.get("python") or spots[node].python, launch.options
    given = {name: value for name, value in options.items() if name not in (*CLIENT_OPTIONS, "python")}
    if launch.backend == "local":
        served = [launch.model, spots[0].host, str(spots[0].port), json.dumps(given)]
        keys = {f"ROLLYARD_{name.upper()}": options.get(name) for name in ("api_key", "admin_key")}
        return Command([python, "-m", "rollyard.serve.embedded", *served], keys)
    if launch.backend == "vllm":  # which has no such flag: its build decides
        given.pop("device", None)
    made, flags = (_vllm if launch.backend == "vllm" else _sglang)(launch, role, spots, node)
    flags["stream_interval"] = STREAM_INTERVAL
    made.words = [python, "-m", *made.words, *_spelled(flags | given, negates=launch.backend == "vllm")]
    return made


def _vllm(launch: Launch, role: Role, spots: list[Spot], node: int) -> tuple[Command, dict[str, Any]]:
    head, own = spots[0], spots[node]
    made = Command(["vllm.entrypoints.cli.main", "serve", launch.model])
    made.env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": launch.options.get("api_key")}
    made.defaults = {"VLLM_NO_USAGE_STATS": "1"} | ({"VLLM_HOST_IP": own.host} if launch.ray else {})
    flags: dict[str, Any] = {"host": head.host, "port": head.port, "tensor_parallel_size": launch.tp}
    flags |= {"logprobs_mode": "processed_logprobs", "enable_scale_out": True, "enable_prompt_tokens_details": True}
    flags |= {"disable_uvicorn_access_log": True, "distributed_executor_backend": _EXECUTORS.get(launch.executor)}
    if own.has_gpus:
        flags |= {"enable_sleep_mode": True, "weight_transfer_config": {"backend": "nccl"}}
    else:  # where it would take most of the memory, and the same cores as every other replica
        made.defaults |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if launch.executor != "mp":
        made.env["CUDA_VISIBLE_DEVICES"] = None  # the server itself was given none, and must still see their kind
    if len(spots) > 1:
        flags |= {"nnodes": len(spots), "node_rank": node, "master_addr": head.host, "master_port": head.spare_ports[0]}
        flags |= {"distributed_executor_backend": "mp", "headless": True if node else None}
    if role != "both":
        kind = "kv_producer" if role == "prefill" else "kv_consumer"
        flags["kv_transfer_config"] = {"kv_connector": "NixlConnector", "kv_role": kind}
        made.env |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": own.host, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(own.spare_ports[1])}
    return made, flags


def _sglang(launch: Launch, role: Role, spots: list[Spot], node: int) -> tuple[Command, dict[str, Any]]:
    head, own = spots[0], spots[node]
    made = Command(["sglang.launch_server"], defaults={"SGLANG_HOST_IP": own.host} if launch.ray else {})
    flags: dict[str, Any] = {"model_path": launch.model, "host": own.host, "port": own.port, "tp_size": launch.tp}
    flags |= {"incremental_streaming_output": True, "enable_metrics": True, "log_level_http": "warning"}
    flags |= {"api_key": launch.options.get("api_key"), "admin_api_key": launch.options.get("admin_key")}
    if not own.has_gpus:
        made.defaults["SGLANG_USE_CPU_ENGINE"], flags["device"] = "1", "cpu"
    if len(spots) > 1:
        flags |= {"nnodes": len(spots), "node_rank": node, "dist_init_addr": f"{head.host}:{head.spare_ports[0]}"}
    if role != "both":
        flags["disaggregation_mode"] = role
        flags["disaggregation_bootstrap_port"] = head.spare_ports[1] if role == "prefill" else None
    return made, flags


def _spelled(flags: Mapping[str, Any], negates: bool) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [f"--{flag}"] if value else [f"--no-{flag}"] * negates
        elif isinstance(value, list | tuple):
            words += [f"--{flag}", *map(str, value)]
        elif value is not None:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words
