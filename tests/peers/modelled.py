"""Runs the simulator's replica on the real clock."""

import asyncio

from rollyard.bench.hardware import hardware_for
from rollyard.bench.replica import SimulatedReplica, SimulatedRequest

H200 = hardware_for("Qwen3-4B", "H200", memory_share=0.6)


class Paced:
    """A simulated replica that takes real time. `speed` is modelled seconds for each real one."""

    def __init__(self, hardware=H200, speed=1.0):
        self.replica, self._speed, self._timer = SimulatedReplica(hardware), speed, None

    async def run(self, group, prompt_tokens, sample, response_tokens, max_tokens):
        """Wait until `max_tokens` have been generated, and return how many tokens were cached."""
        loop = asyncio.get_running_loop()
        request = SimulatedRequest(
            prompt_parts=[(group, prompt_tokens)],
            response_key=(group, sample),
            response_tokens=response_tokens,
            max_tokens=max_tokens,
            owner=loop.create_future(),
        )
        self.replica.waiting.append(request)
        self._schedule(self.replica.wake(loop.time() * self._speed))
        await request.owner
        return request.cached_tokens

    def _schedule(self, end):
        if self._timer:
            self._timer.cancel()
        self._timer = end and asyncio.get_running_loop().call_at(end / self._speed, self._on_steps_done, end)

    def _on_steps_done(self, now):
        for request in self.replica.finish_steps():
            if not request.owner.done():
                request.owner.set_result(None)
        self._schedule(self.replica.wake(now))
