"""One call's episodes and rewards on a crew."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import cloudpickle

from rollyard.episode import EpisodeContext, Halted
from rollyard.episode.agents import AgentRegistry
from rollyard.episode.context import episode_ids
from rollyard.episode.runner import EpisodeRunner, EpisodeSpec, Parcels, Progress, RunnerSpec, unwrapped
from rollyard.errors import InputError, RollyardError
from rollyard.process.rpc import ConnectionLost
from rollyard.rewards.processes import CannotMove
from rollyard.rewards.signatures import Candidate
from rollyard.rewards.values import RewardError
from rollyard.types import TurnResult
from rollyard.workers.handle import WorkerHandle
from rollyard.workers.pool import Crashed, WorkerPool

_calls = itertools.count()


@dataclass(slots=True)
class _Lent:
    saved: dict[int, TurnResult]  # its turns from before its present worker
    hand: WorkerHandle | None = None
    id: int = 0


class PoolRunner(EpisodeRunner):
    """If it `plays` none, the crew only scores. A row that cannot be sent is played here."""

    def __init__(self, stage: EpisodeContext, cast: AgentRegistry, worker_pool: WorkerPool, plays: bool) -> None:
        super().__init__(stage, cast)
        self._worker_pool, self._plays, self._call = worker_pool, plays, next(_calls)
        self._parcels = Parcels()
        self._lent: dict[int, _Lent] = {}

    async def hire(self, kit: RunnerSpec) -> None:
        try:
            await self._worker_pool.hire(self._call, kit)
        except RollyardError as error:
            raise InputError(f"the agent, tools and reward cannot be loaded in a worker: {error}") from error

    async def play(self, number: int, part: EpisodeSpec) -> Candidate:
        if not self._plays or (prompt := self._parcels.of(part.prompt)) is None:
            return await super().play(number, part)
        lent = self._lent[number] = _Lent(dict(part.saved or {}))

        async def errand(hand: WorkerHandle) -> bytes | str:
            if lent.hand:
                lent.saved |= (await lent.hand.turns()).get(lent.id, {})
            lent.hand, lent.id = hand, next(episode_ids)
            rest = part._replace(saved=lent.saved, id=lent.id)[1:]
            return await hand.channel.call("runner_server.play", self._call, number, prompt, *rest)  # type: ignore[no-any-return]

        try:
            return unwrapped(await self._worker_pool.run(self._call, errand, part.prompt))
        except Crashed as error:
            return self.give_up(number, part, f"the episode {error}")
        except RollyardError as error:
            return self.give_up(number, part, f"its worker failed: {error}")

    async def score(self, name: str | None, keywords: dict[str, Any]) -> Any:
        try:
            packed = cloudpickle.dumps(keywords)
        except Exception as error:
            raise CannotMove from error
        try:
            result = await self._worker_pool.run(
                self._call, lambda h: h.channel.call("runner_server.score", self._call, name, packed)
            )
        except Crashed as error:
            raise RewardError(f"the reward {error}") from error
        except Halted as halt:  # the sample is whole, so it is scored here
            raise CannotMove from halt
        return cloudpickle.loads(result)

    async def progress(self) -> Progress:
        places = {number: (lent.hand, lent.id, dict(lent.saved)) for number, lent in self._lent.items()}
        turns = {hand: await hand.turns() for hand in {hand for hand, _, _ in places.values() if hand}}
        theirs = {n: saved | (turns[hand].get(id, {}) if hand else {}) for n, (hand, id, saved) in places.items()}
        return await super().progress() | theirs

    def forget(self, number: int) -> None:
        super().forget(number)
        if (lent := self._lent.pop(number, None)) and lent.hand and lent.hand.alive:
            lent.hand.channel.tell("forget", self._call, number, lent.id)

    async def flush(self) -> None:
        async def flush(hand: WorkerHandle) -> None:
            with contextlib.suppress(ConnectionLost):
                await hand.channel.call("flush")

        if self._plays and (flushes := [asyncio.create_task(flush(hand)) for hand in self._worker_pool.hands]):
            await asyncio.wait(flushes, timeout=1.0)  # one that is busy has all that it needs to go on
        await super().flush()

    async def close(self) -> None:
        await self._worker_pool.dismiss(self._call)
        await super().close()
