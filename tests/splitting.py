"""Prefill and decode replicas that hold their clients to the order and the fields in vLLM's and SGLang's source."""

import asyncio
import time
import uuid

from aiohttp import web

from trainable import Trainable, wait_until

FOR_A_DECODER = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
)


class Exchange:
    """Stands in for the KV transfer between replicas. `breaches` has each rule that a client broke."""

    def __init__(self):
        self.leases, self.rooms, self.breaches, self.made = {}, {}, [], []

    def replica(self, kind, role, **settings):
        self.made.append(DisaggregatedReplica(self, kind, role, **settings))
        return self.made[-1]

    def require(self, holds, rule):
        if not holds:
            self.breaches.append(rule)
            raise web.HTTPBadRequest(text=rule)


class DisaggregatedReplica(Trainable):
    """A prefill or decode replica. `fault(call)` is awaited before a stage's work, and may return a status."""

    def __init__(self, exchange, kind, role, **settings):
        self.exchange, self.kind, self.role = exchange, kind, role
        self.fault, self.received = None, []
        super().__init__(kind, **settings)

    @property
    def name(self):
        """The name to give to a yard. It has no role for SGLang, which reports its own."""
        return self.url if self.kind == "sglang" else f"{self.role}={self.url}"

    def _pages(self):
        pages = super()._pages()
        if self.kind == "sglang":
            pages["/server_info"] |= {"disaggregation_mode": self.role, "disaggregation_bootstrap_port": self.port + 1}
        return pages

    async def _generate(self, request, call):
        if call.is_probe:
            return await super()._generate(request, call) if self.kind == "vllm" else web.Response(status=400)
        self.received.append(call)
        if self.fault and (status := await self.fault(call)):
            return web.json_response({"error": {"message": "scripted fault"}}, status=status)
        answer = await getattr(self, f"_{self.kind}_{self.role}_stage")(request, call)
        return answer or await super()._generate(request, call)

    async def _vllm_prefill_stage(self, request, call):
        require, body = self.exchange.require, call.body
        require(body.get("kv_transfer_params") == FOR_A_DECODER, "a prefill names no remote blocks")
        require((call.max_tokens, body["stream"]) == (1, False) and "stream_options" not in body, "one token, whole")
        while self.frozen:
            await asyncio.sleep(0.002)
        transfer = {"do_remote_prefill": True, "do_remote_decode": False, "remote_block_ids": [[3, 4]], "tp_size": 1}
        transfer |= {"remote_engine_id": self.url, "remote_request_id": uuid.uuid4().hex, "later": {"field": None}}
        facts = call.context, request.headers.get("X-Request-Id"), body.get("cache_salt"), self.bias
        self.exchange.leases[transfer["remote_request_id"]] = transfer, facts
        logprobs = {"content": [{"logprob": -99.0}]} if "token_ids" in body else {"token_logprobs": [-99.0]}
        choice = {"token_ids": [299], "logprobs": logprobs, "finish_reason": "length"}
        return web.json_response({"choices": [choice], "kv_transfer_params": transfer})

    async def _vllm_decode_stage(self, request, call):
        if transfer := call.body.get("kv_transfer_params"):
            facts = call.context, request.headers.get("X-Request-Id", "none"), call.body.get("cache_salt"), self.bias
            lease = self.exchange.leases.pop(transfer.get("remote_request_id"), None)
            self.exchange.require(
                lease == (transfer, facts), "a decode follows its prefill, with its fields and weights"
            )

    async def _rendezvous(self, call, port):
        """Wait in the bootstrap room until both stages are there."""
        body, require = call.body, self.exchange.require
        require(isinstance(room := body.get("bootstrap_room"), int) and 0 < room < 2**63, "a room is needed")
        require(
            body["bootstrap_host"] == "127.0.0.1" and body["bootstrap_port"] == (port or body["bootstrap_port"]), "port"
        )
        present = self.exchange.rooms.setdefault(room, {})
        require(self.role not in present, "a room is used once")
        present[self.role] = body, self.bias
        began = time.monotonic()
        while len(present) < 2:
            require(time.monotonic() < began + 30, "one stage waited for one that never came")
            await asyncio.sleep(0.002)
        require(present["prefill"] == present["decode"], "both stages have one body, and the same weights")

    async def _sglang_prefill_stage(self, request, call):
        await self._rendezvous(call, self.port + 1)
        event = '{"meta_info": {"finish_reason": {"type": "length", "length": 0}, "cached_tokens": 0}}'
        return web.Response(text=f"data: {event}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    async def _sglang_decode_stage(self, request, call):
        await self._rendezvous(call, None)


def long_rows(count, size=900):
    return [[10 + row % 250, 10 + row // 250, *([12] * size)] for row in range(count)]


def split_calls(replica):
    return [call for call in replica.received if call.body.get("kv_transfer_params") or "bootstrap_room" in call.body]


def wait_idle(*replicas):
    wait_until(lambda: not any(replica.running for replica in replicas))
