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

from rollyard.engines.control import Rendezvous, UpdateTarget
from rollyard.errors import InputError, RollyardError, require

dist: Any = torch.distributed  # its annotations leave out most of what is used here
TIMEOUT = datetime.timedelta(seconds=300)


class BroadcastGroup:
    """A process group that is made in two steps: the engines must get its `rendezvous` before `form` waits."""

    def __init__(self, targets: Sequence[UpdateTarget], device: torch.device) -> None:
        protocols = {target.traits.protocol for target in targets}
        if protocols not in ({"sglang"}, {"vllm"}):
            raise InputError("a broadcast needs a pool that is all vLLM or all SGLang: use the transport 'folder'")
        self.device, self._members = device, _identities(targets)
        self._vllm: Any = None
        if protocols == {"vllm"}:
            self._vllm = require("vllm.distributed.weight_transfer.nccl_common", "A broadcast to vLLM")
            if device.type != "cuda":
                raise InputError("vLLM takes a broadcast only over NCCL, from a GPU: use the transport 'folder'")
        self.ranks, size = {}, 1
        for target in targets:
            self.ranks[target.replica], size = size, size + target.traits.workers
        family, address = _address_towards(targets[0].traits.host or "127.0.0.1")
        self._listener = socket.create_server((address, 0), family=family)
        backend = "nccl" if device.type == "cuda" else "gloo"
        port = self._listener.getsockname()[1]
        name = f"rollyard-{secrets.token_hex(4)}"
        self.rendezvous = Rendezvous(name=name, address=address, port=port, size=size, backend=backend)
        self._group: Any = None
        self._store: Any = None
        if not self._vllm:
            options = {"wait_for_workers": False, "master_listen_fd": self._listener.detach()}
            self._store = dist.TCPStore(address, port, None, True, TIMEOUT, **options)

    def fits(self, targets: Sequence[UpdateTarget], device: torch.device) -> bool:
        """Return whether it has exactly these replicas, none of which has restarted since."""
        return self._members == _identities(targets) and self.device == device

    def form(self, joining: Future[None]) -> None:
        """Wait for the engines' workers to join. Give up as soon as an engine refuses."""
        name, size = self.rendezvous.name, self.rendezvous.size
        if self._vllm:
            self._listener.close()  # vLLM's own code listens there
            info = {"master_address": self.rendezvous.address, "master_port": self.rendezvous.port, "world_size": size}
            with torch.cuda.device(self.device):
                self._group = self._vllm.trainer_init(info)
            return
        assert self._store
        # Over gloo each worker leaves a key, beside the one that counts them all. Over NCCL they answer at once.
        while self._store.num_keys() < size and not joining.done():
            time.sleep(0.01)
        if joining.done():
            joining.result()
        store = dist.PrefixStore(name, self._store)
        c10d = dist.distributed_c10d
        # No public call makes a group that has other members than the default one. SGLang makes its side so too.
        self._group, _ = c10d._new_process_group_helper(
            size, 0, [], dist.Backend(self.rendezvous.backend), store, group_name=name, timeout=TIMEOUT
        )
        c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}

    def send(self, tensors: list[torch.Tensor], receiving: Future[list[int]]) -> None:
        """Broadcast the tensors. Give up if an engine has answered without taking them, unless vLLM's code sends."""
        for tensor in tensors:
            tensor = tensor.to(self.device).contiguous()
            if self._vllm:
                self._group.broadcast(tensor, src=0, stream=torch.cuda.current_stream(self.device))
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

    def close(self) -> None:
        group, self._group, self._store = self._group, None, None
        self._listener.close()
        if group is not None and self._vllm:
            group.destroy()
        elif group is not None and group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)


def _wait_in_background(work: Any, group: Any) -> None:
    """Hold the group. Its last holder waits for an unfinished broadcast to time out, and the trainer must not."""
    with contextlib.suppress(RuntimeError):
        work.wait()


def _identities(targets: Sequence[UpdateTarget]) -> set[tuple[int, int]]:
    return {(target.replica, target.starts) for target in targets}


def _address_towards(host: str) -> tuple[socket.AddressFamily, str]:
    """Return this machine's address on the route to that host. Connecting a datagram socket sends nothing."""
    if address := os.environ.get("ROLLYARD_ADDRESS"):
        return socket.AF_INET6 if ":" in address else socket.AF_INET, address
    family, *_, peer = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return family, probe.getsockname()[0]
