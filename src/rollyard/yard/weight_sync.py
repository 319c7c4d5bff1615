"""A yard's side of weight updates, sleep and wake."""

from typing import Any

from rollyard.errors import RollyardError, log
from rollyard.weights.sender import WeightSender
from rollyard.weights.update import Update, UpdateOptions, UpdateOutcome
from rollyard.yard.runtime import Runtime

ASLEEP = "the pool is asleep: call wake()"
DISCARDED = "the pool discarded its weights: call update_weights()"


class WeightSync:
    """Sends weights to the fleet, and knows which version the pool serves, if it serves at all."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sender = WeightSender(runtime.config.model_name, runtime.config.trust_remote_code)
        self._not_serving: str | None = None
        self.version = 0

    def check_serving(self) -> None:
        if self._not_serving:
            raise RollyardError(self._not_serving)

    def send(self, source: Any, options: UpdateOptions) -> Update:
        """Run a whole update. This blocks, so call it in any thread but the loop's."""
        return self._sender.send(source, options, lambda *step: self._runtime.submit(self.step(*step)))

    async def step(self, name: str, *arguments: Any) -> Any:
        """Call one method of the fleet's `Updates`."""
        async with self._runtime.use_fleet() as fleet:
            result = await getattr(fleet.updates, name)(*arguments)
        if isinstance(result, UpdateOutcome):
            self.version = result.version
            if self._not_serving == DISCARDED:
                self._not_serving = None
        return result

    async def sleep(self, discard: bool) -> None:
        await self.step("sleep", discard)
        self._not_serving = ASLEEP

    async def wake(self) -> None:
        self._not_serving = None if await self.step("wake") else DISCARDED

    async def adopt(self, version: int) -> None:
        """Go on from a checkpoint's version, if the engines still hold it."""
        self.version = await self.step("adopt", version)
        if self.version < version:
            advice = f"first call update_weights(..., version={version})"
            log.warning("the state was saved at version %d, and the pool is at %d: %s", version, self.version, advice)

    def close(self) -> None:
        self._sender.close()
