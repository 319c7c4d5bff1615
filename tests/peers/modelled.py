"""The simulator's replica, on the real clock."""

import asyncio

from rollyard.bench.hardware import hardware_for
from rollyard.bench.replica import Request, SimulatedReplica

H200 = hardware_for("Qwen3-4B", "H200", memory_share=0.6)


class Paced:
    """`speed` is modelled seconds for each real one."""

    def __init__(self, hardware=H200, speed=1.0):
        self.replica, self._speed, self._timer = SimulatedReplica(hardware), speed, None

    async def run(self, group, prompt_tokens, sample, own_tokens, want):
        """Returns the cached tokens, once `want` have been made."""
        loop = asyncio.get_running_loop()
        request = Request([(group, prompt_tokens)], (group, sample), own_tokens, want, loop.create_future())
        self.replica.waiting.append(request)
        now = loop.time() * self._speed
        self._set(self.replica.begin(now) if self.replica.ends_at is None else self.replica.cut(now))
        await request.owner
        return request.cached

    def _set(self, end):
        if self._timer:
            self._timer.cancel()
        self._timer = end and asyncio.get_running_loop().call_at(end / self._speed, self._stepped, end)

    def _stepped(self, now):
        for request in self.replica.end():
            if not request.owner.done():
                request.owner.set_result(None)
        self._set(self.replica.begin(now))
