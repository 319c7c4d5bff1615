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
    """Made in two steps, as the engines must be told where to meet before `form` waits for them."""

    def __init__(self, targets: Sequence[UpdateTarget], device: torch.device) -> None:
        protocols = {target.traits.protocol for target in targets}
        if protocols not in ({"sglang"}, {"vllm"}):
            raise InputError("a broadcast needs a pool that is all vLLM or all SGLang: use the transport 'folder'")
        self._protocol, self.device, self.members = protocols.pop(), device, members(targets)
        self._vllm: Any = None
        if self._protocol == "vllm":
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
        self.meeting = Rendezvous(f"rollyard-{secrets.token_hex(4)}", address, port, size, backend)
        self._group: Any = None
        self._store: Any = None
        if not self._vllm:
            options = {"wait_for_workers": False, "master_listen_fd": self._listener.detach()}
            self._store = dist.TCPStore(address, self.meeting.port, None, True, TIMEOUT, **options)

    def form(self, joining: Future[None]) -> None:
        """It gives up as soon as an engine refuses to join."""
        meeting = self.meeting
        if self._vllm:
            self._listener.close()  # vLLM's own code listens there
            place = {"master_address": meeting.address, "master_port": meeting.port, "world_size": meeting.size}
            with torch.cuda.device(self.device):
                self._group = self._vllm.trainer_init(place)
            return
        assert self._store
        # Over gloo each worker leaves a key, beside the one that counts them all. Over NCCL they answer at once.
        while self._store.num_keys() < meeting.size and not joining.done():
            time.sleep(0.01)
        if joining.done():
            joining.result()
        store = dist.PrefixStore(meeting.name, self._store)
        c10d = dist.distributed_c10d
        # No public call makes a group that has other members than the default one. SGLang makes its side so too.
        self._group, _ = c10d._new_process_group_helper(
            meeting.size, 0, [], dist.Backend(meeting.backend), store, group_name=meeting.name, timeout=TIMEOUT
        )
        c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(meeting.size)}

    def send(self, tensors: list[torch.Tensor], receiving: Future[list[int]]) -> None:
        """It gives up once the engines have answered without taking them, where the back end lets it."""
        for tensor in tensors:
            tensor = tensor.to(self.device).contiguous()
            if self._vllm:
                self._group.broadcast(tensor, src=0, stream=torch.cuda.current_stream(self.device))
                continue
            options = dist.BroadcastOptions()
            options.rootRank, pause_s = 0, 1e-5
            work = self._group.broadcast([tensor], options)
            while not work.is_completed():
                if receiving.done() and len(receiving.result()) < len(self.members):
                    threading.Thread(target=_outlive, args=(work, self._group), daemon=True).start()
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


def _outlive(work: Any, group: Any) -> None:
    """Whoever lets go of a group last waits for its unfinished broadcast to time out. That must not be the trainer."""
    with contextlib.suppress(RuntimeError):
        work.wait()


def members(targets: Sequence[UpdateTarget]) -> set[tuple[int, int]]:
    return {(target.replica, target.starts) for target in targets}


def _address_towards(host: str) -> tuple[socket.AddressFamily, str]:
    """This machine's address on the route to that host. Connecting a datagram socket sends nothing."""
    if address := os.environ.get("ROLLYARD_ADDRESS"):
        return socket.AF_INET6 if ":" in address else socket.AF_INET, address
    family, *_, peer = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return family, probe.getsockname()[0]
