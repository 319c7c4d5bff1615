"""What verl needs to train without a GPU: a platform, and a rollout back end, which is our embedded engine.

It is loaded through VERL_USE_EXTERNAL_MODULES, and has nothing of the integration in it.
"""

import asyncio
import os
import socket
import uuid

import numpy as np
import ray
import torch
import torch.distributed as dist
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

for name in ("empty_cache", "max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved"):
    setattr(torch.cpu, name, lambda *_: 0)
torch.cpu.mem_get_info = lambda *_: (1, 1)
_init = dist.init_process_group
dist.init_process_group = lambda backend=None, *rest, **named: _init("gloo", *rest, **named)


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", torch.cpu

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_device(self, *_):
        pass

    synchronize = empty_cache = set_allocator_settings = set_device


from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout  # noqa: E402
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput  # noqa: E402


class Server:
    """It aborts, parks and sleeps as verl's vLLM server does."""

    def __init__(self, rank, model, prompt_length, response_length):
        from rollyard.engines.embedded.engine import EmbeddedEngine

        self._rank, self._lengths, self._engine = rank, (prompt_length, response_length), EmbeddedEngine(model)
        self._open, self._admits, self._asleep, self.global_steps = set(), asyncio.Event(), False, None
        self._admits.set()
        # With HOLD_ONE, one request stands still after a token until it is aborted, so that an abort is certain.
        self._holds, self._aborted = rank == 1 and "HOLD_ONE" in os.environ, asyncio.Event()

    async def address(self):
        """One that is its own, and at which nothing listens."""
        await self._engine.start()
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{self._socket.getsockname()[1]}"

    async def generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None):
        from rollyard import Sampling
        from rollyard.engines import Output, Request

        await self._admits.wait()
        assert not self._asleep
        fields, (prompt_length, response_length) = dict(sampling_params), self._lengths
        most = fields.pop("max_tokens", min(response_length, prompt_length + response_length - len(prompt_ids)))
        wants_logprobs, out = fields.pop("logprobs"), Output()
        held, self._holds = self._holds, False
        if held:
            most = 1
            self._aborted.clear()
        request = Request(request_id, np.array(prompt_ids, np.int32), Sampling(**fields), most, uuid.uuid4().int >> 70)
        self._open.add(request_id)
        await self._engine.generate(request, out)
        self._open.discard(request_id)
        if held:
            await self._aborted.wait()
            out.finish = "abort"
        print(f"replica {self._rank} at step {self.global_steps}, temperature {fields['temperature']}: {out.finish}")
        return TokenOutput(
            token_ids=out.tokens.tolist(),
            log_probs=out.logprobs.tolist() if wants_logprobs else None,
            stop_reason="aborted" if out.finish == "abort" else "completed",
            extra_fields={"global_steps": self.global_steps, "num_cached_tokens": out.cached_tokens},
        )

    async def update(self, tensors, global_steps):
        from rollyard.engines.control import Bucket

        control = self._engine.control
        await control.pause(flush=True)
        await control.begin(False)
        await control.receive(Bucket([], None, list(tensors.items())))
        await control.end(str(global_steps))
        await control.resume()
        self.global_steps, self._asleep = global_steps, False

    async def abort_all_requests(self, reject_request=False):
        self._admits.clear()
        self._aborted.set()
        for request_id in list(self._open):
            await self._engine.abort(request_id)

    async def resume_generation(self):
        self._admits.set()

    async def sleep(self):
        self._asleep = True

    async def wake_up(self):
        self._asleep = False


class Replica(RolloutReplica):
    async def launch_servers(self):
        actor = ray.remote(Server).options(name=f"server-{self.replica_rank}", num_cpus=0)
        lengths = self.config.prompt_length, self.config.response_length
        self._server_handle = actor.remote(self.replica_rank, self.model_config.path, *lengths)
        self.servers, self._server_address = [self._server_handle], await self._server_handle.address.remote()


class Adapter(BaseRollout):
    async def update_weights(self, weights, global_steps=None, **_):
        await ray.get_actor(f"server-{dist.get_rank()}").update.remote(dict(weights), global_steps)

    async def resume(self, tags):
        pass

    async def release(self):
        pass


RolloutReplicaRegistry.register("embedded", lambda: Replica)
_ROLLOUT_REGISTRY["embedded", "async"] = "verl_on_cpu.Adapter"
