"""This module builds the command that starts one node's part of a replica, with the flags that RL needs."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollyard.cluster.launch import CLIENT_OPTIONS, Launch
from rollyard.types import Role

_Flags = dict[str, Any]
STREAM_INTERVAL = 16  # an event for each token costs the client seven times the CPU
_EXECUTORS = {
    "ray": "rollyard.cluster.placed_executor.PlacedExecutor",
    "actors": "rollyard.cluster.actor_executor.ActorExecutor",
}


class NodeInfo(NamedTuple):
    host: str
    port: int
    dist_port: int  # for the rendezvous of a replica's nodes
    kv_port: int  # for KV transfers from prefill to decode replicas
    python: str


@dataclass(slots=True)
class Command:
    argv: list[str]
    env: dict[str, str | None] = field(default_factory=dict)  # None unsets a variable
    default_env: dict[str, str] = field(default_factory=dict)  # the user's environment overrides these


def build_command(launch: Launch, role: Role, nodes: list[NodeInfo], rank: int, has_gpus: bool) -> Command:
    """Return the command for `nodes[rank]`. The user's options override our flags, and None removes a flag."""
    python = launch.options.get("python") or nodes[rank].python
    options = {name: value for name, value in launch.options.items() if name not in (*CLIENT_OPTIONS, "python")}
    if launch.backend == "local":
        args = [launch.model, nodes[0].host, str(nodes[0].port), json.dumps(options)]
        keys = {f"ROLLYARD_{name.upper()}": launch.options.get(name) for name in ("api_key", "admin_key")}
        return Command([python, "-m", "rollyard.serve.embedded", *args], keys)
    if is_vllm := launch.backend == "vllm":
        options.pop("device", None)  # vLLM has no such flag, as its build decides
    command, flags = (_vllm if is_vllm else _sglang)(launch, role, nodes, rank, has_gpus)
    flags |= {"stream_interval": STREAM_INTERVAL} | options
    command.argv = [python, "-m", *command.argv, *_to_argv(flags, has_negative_flags=is_vllm)]
    return command


def _vllm(launch: Launch, role: Role, nodes: list[NodeInfo], rank: int, has_gpus: bool) -> tuple[Command, _Flags]:
    head, node = nodes[0], nodes[rank]
    command = Command(["vllm.entrypoints.cli.main", "serve", launch.model])
    command.env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": launch.options.get("api_key")}
    command.default_env = {"VLLM_NO_USAGE_STATS": "1"} | ({"VLLM_HOST_IP": node.host} if launch.ray else {})
    flags: _Flags = {"host": head.host, "port": head.port, "tensor_parallel_size": launch.tp}
    flags |= {"logprobs_mode": "processed_logprobs", "enable_scale_out": True, "enable_prompt_tokens_details": True}
    flags |= {"disable_uvicorn_access_log": True, "distributed_executor_backend": _EXECUTORS.get(launch.executor)}
    if has_gpus:
        flags |= {"enable_sleep_mode": True, "weight_transfer_config": {"backend": "nccl"}}
    else:  # by default, each CPU replica would take most of the memory and bind to the same cores
        command.default_env |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if launch.executor != "mp":
        command.env["CUDA_VISIBLE_DEVICES"] = None  # Ray gives the server no GPU, but it must detect their kind
    if len(nodes) > 1:
        flags |= {"nnodes": len(nodes), "node_rank": rank, "master_addr": head.host, "master_port": head.dist_port}
        flags |= {"distributed_executor_backend": "mp", "headless": True if rank else None}
    if role != "both":
        kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
        flags["kv_transfer_config"] = {"kv_connector": "NixlConnector", "kv_role": kv_role}
        command.env |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": node.host, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(node.kv_port)}
    return command, flags


def _sglang(launch: Launch, role: Role, nodes: list[NodeInfo], rank: int, has_gpus: bool) -> tuple[Command, _Flags]:
    head, node = nodes[0], nodes[rank]
    command = Command(["sglang.launch_server"], default_env={"SGLANG_HOST_IP": node.host} if launch.ray else {})
    flags: _Flags = {"model_path": launch.model, "host": node.host, "port": node.port, "tp_size": launch.tp}
    flags |= {"incremental_streaming_output": True, "enable_metrics": True, "log_level_http": "warning"}
    flags |= {"api_key": launch.options.get("api_key"), "admin_api_key": launch.options.get("admin_key")}
    if not has_gpus:
        command.default_env["SGLANG_USE_CPU_ENGINE"] = "1"
        flags["device"] = "cpu"
    if len(nodes) > 1:
        flags |= {"nnodes": len(nodes), "node_rank": rank, "dist_init_addr": f"{head.host}:{head.dist_port}"}
    if role != "both":
        flags["disaggregation_mode"] = role
        flags["disaggregation_bootstrap_port"] = head.kv_port if role == "prefill" else None
    return command, flags


def _to_argv(flags: _Flags, has_negative_flags: bool) -> list[str]:
    argv = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if value is True:
            argv.append(f"--{flag}")
        elif value is False:
            argv += [f"--no-{flag}"] if has_negative_flags else []
        elif isinstance(value, list | tuple):
            argv += [f"--{flag}", *map(str, value)]
        elif value is not None:
            argv += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return argv
