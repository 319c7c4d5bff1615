"""The trainer's side of a process group with the engines' workers, in each engine's own protocol."""

import contextlib
import datetime
import os
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed

from rollyard.checkpoint.tensors import NamedTensor
from rollyard.engines.control import Bucket, Rendezvous, specs_of
from rollyard.errors import InputError, RollyardError, require
from rollyard.weights.update import FleetCall, UpdateTarget

dist: Any = torch.distributed  # its annotations leave out most of what is used here
TIMEOUT = datetime.timedelta(seconds=300)


class BroadcastGroup:
    """Broadcasts buckets to replicas. It keeps its process group for as long as they stay the same."""

    def __init__(self) -> None:
        self._members: dict[int, int] = {}  # how often each replica in the group had started when it joined
        self._device = torch.device("cpu")
        self._name = ""
        self._vllm: Any = None  # vLLM's module for trainers, if the replicas are vLLM's
        self._group: Any = None
        self._store: Any = None

    def join(self, targets: Sequence[UpdateTarget], device: torch.device, call_fleet: FleetCall) -> None:
        """Form a group with exactly these replicas, unless the current one is that and none has restarted."""
        members = {target.replica: target.starts for target in targets}
        if (members, device) == (self._members, self._device):
            return
        self.close()
        protocols = {target.traits.protocol for target in targets}
        if protocols not in ({"sglang"}, {"vllm"}):
            raise InputError("a broadcast needs a pool that is all vLLM or all SGLang: use the transport 'folder'")
        self._device, self._name, self._vllm = device, f"rollyard-{secrets.token_hex(4)}", None
        if protocols == {"vllm"}:
            self._vllm = require("vllm.distributed.weight_transfer.nccl_common", "A broadcast to vLLM")
            if device.type != "cuda":
                raise InputError("vLLM takes a broadcast only over NCCL, from a GPU: use the transport 'folder'")
        try:
            self._form(targets, call_fleet).result()
        except BaseException:
            self.close()
            raise
        self._members = members

    def _form(self, targets: Sequence[UpdateTarget], call_fleet: FleetCall) -> Future[None]:
        """Tell the engines' workers to join, and wait for them. Give up as soon as an engine refuses."""
        ranks, size = {}, 1
        for target in targets:
            ranks[target.replica], size = size, size + target.traits.workers
        family, address = _address_towards(targets[0].traits.host or "127.0.0.1")
        with socket.create_server((address, 0), family=family) as listener:
            port = listener.getsockname()[1]
            if not self._vllm:  # vLLM's own code listens on the port
                options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
                self._store = dist.TCPStore(address, port, None, True, TIMEOUT, **options)
        name, backend = self._name, "nccl" if self._device.type == "cuda" else "gloo"
        rendezvous = Rendezvous(name=name, address=address, port=port, size=size, backend=backend)
        joining = call_fleet("join", rendezvous, ranks)
        if self._vllm:
            info = {"master_address": address, "master_port": port, "world_size": size}
            with torch.cuda.device(self._device):
                self._group = self._vllm.trainer_init(info)
            return joining
        # Over gloo each worker leaves a key, beside the one that counts them all. Over NCCL they answer at once.
        while self._store.num_keys() < size and not joining.done():
            time.sleep(0.01)
        if joining.done():
            joining.result()
        store = dist.PrefixStore(name, self._store)
        c10d = dist.distributed_c10d
        # No public call makes a group that has other members than the default one. SGLang makes its side so too.
        self._group, _ = c10d._new_process_group_helper(
            size, 0, [], dist.Backend(backend), store, group_name=name, timeout=TIMEOUT
        )
        c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}
        return joining

    def send(self, bucket: list[NamedTensor], call_fleet: FleetCall) -> list[int]:
        """Return the replicas that took the bucket. Give up if one answers without it, unless vLLM's code sends."""
        message = Bucket(specs_of(bucket), group=self._name)
        receiving: Future[list[int]] = call_fleet("deliver", dict.fromkeys(self._members, message))
        for _, tensor in bucket:
            tensor = tensor.to(self._device).contiguous()
            if self._vllm:
                self._group.broadcast(tensor, src=0, stream=torch.cuda.current_stream(self._device))
                continue
            options = dist.BroadcastOptions()
            options.rootRank = 0
            work = self._group.broadcast([tensor], options)
            pause_s = 1e-5
            while not work.is_completed():
                if receiving.done() and len(receiving.result()) < len(self._members):
                    threading.Thread(target=_wait_in_background, args=(work, self._group), daemon=True).start()
                    raise RollyardError("a replica has left the broadcast")
                time.sleep(pause_s := min(2 * pause_s, 0.002))
            work.wait()
        return receiving.result()

    def close(self) -> None:
        """Leave the process group. The next `join` forms a new one."""
        group, self._group, self._store, self._members = self._group, None, None, {}
        if group is not None and self._vllm:
            group.destroy()
        elif group is not None and group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)


def _wait_in_background(work: Any, group: Any) -> None:
    """Hold the group. Its last holder waits for an unfinished broadcast to time out, and the trainer must not."""
    with contextlib.suppress(RuntimeError):
        work.wait()


def _address_towards(host: str) -> tuple[socket.AddressFamily, str]:
    """Return this machine's address on the route to that host. Connecting a datagram socket sends nothing."""
    if address := os.environ.get("ROLLYARD_ADDRESS"):
        return socket.AF_INET6 if ":" in address else socket.AF_INET, address
    family, *_, peer = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return family, probe.getsockname()[0]
