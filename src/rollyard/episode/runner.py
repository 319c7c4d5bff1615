"""Where one call's episodes are played: in this process, or beside a fleet that is in another."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from rollyard.episode.agents import AgentRegistry
from rollyard.episode.context import EpisodeContext, EpisodeOptions
from rollyard.episode.episode import Episode, Halted
from rollyard.errors import InputError, RollyardError, describe
from rollyard.process.rpc import Channel, ConnectionLost
from rollyard.process.usercode import pickled
from rollyard.rewards.signatures import Candidate
from rollyard.rewards.threads import is_self_contained
from rollyard.types import Prompt, TurnResult

log = logging.getLogger("rollyard")
Progress = dict[int, dict[int, TurnResult]]
_hired = itertools.count()


class EpisodeSpec(NamedTuple):
    """One sample to be played."""

    prompt: Prompt
    sample: int
    digest: int
    saved: dict[int, TurnResult] | None
    deadline: float | None
    id: int | None = None  # given if its worker may be lost: the fleet then keeps its turns under this


class EpisodeRunner:
    """An episode is known by its number from `play` until `forget`."""

    def __init__(self, stage: EpisodeContext, cast: AgentRegistry) -> None:
        self.stage, self._cast = stage, cast
        self._episodes: dict[int, Episode] = {}

    async def play(self, number: int, part: EpisodeSpec) -> Candidate:
        """It raises only `Halted`, and when it is cancelled."""
        episode = self._episodes[number] = Episode(self.stage, *part)
        try:
            sample = await episode._play(self._cast.agent(part.prompt))
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, Halted | KeyboardInterrupt | GeneratorExit) or (task and task.cancelling()):
                raise
            sample = episode._result(f"the agent failed with {describe(error)}")  # such as a cancellation of its own
        return Candidate(sample, lambda: episode.messages)

    def give_up(self, number: int, part: EpisodeSpec, error: str) -> Candidate:
        """The sample with this error, and with the tokens that it has here."""
        episode = self._episodes.get(number) or Episode(self.stage, *part)
        return Candidate(episode._result(error), lambda: episode.messages)

    async def progress(self) -> Progress:
        """Every episode's turns so far, the open one included. They go on."""
        keys = {number: episode._open_turns() for number, episode in self._episodes.items()}
        partial = await self.stage.fleet.peek([id for turns in keys.values() for id in turns])
        return {
            number: episode._progress({key: partial[id] for id, key in keys.get(number, {}).items() if partial.get(id)})
            for number, episode in self._episodes.items()
        }

    def forget(self, number: int) -> None:
        self._episodes.pop(number, None)

    async def flush(self) -> None:
        """Wait until the samples that have begun have given the fleet their orders."""
        await self.stage.fleet.flush()

    async def close(self) -> None:
        if self.stage.harness_server:
            await self.stage.harness_server.close()


@dataclass(frozen=True, slots=True)
class RunnerSpec:
    """What another process needs to play a call's episodes. A function is there as its pickle."""

    agents: dict[str, str | bytes]
    tools: list[str | bytes]
    rules: EpisodeOptions
    chat: tuple[Any, ...] | None
    sandbox: str
    scoring: tuple[Any, ...] | None = None  # the arguments of a `Scorer`, if it is to score too


def packed(agents: Mapping[str, Any], tools: Sequence[Any], forced: bool) -> tuple[dict[str, Any], list[Any]] | None:
    """None if a copy of these in another process might not do the same, as they reach the caller's objects."""
    if not (
        forced or all(isinstance(x, str | os.PathLike) or is_self_contained(x) for x in (*agents.values(), *tools))
    ):
        return None

    def pack(item: Any) -> str | bytes:
        return os.fspath(item) if isinstance(item, str | os.PathLike) else pickled(item, "an agent or a tool")

    return {name: pack(agent) for name, agent in agents.items()}, list(map(pack, tools))


class Parcels:
    """A prompt is pickled once for its group, whose samples come one after another."""

    def __init__(self) -> None:
        self._last: tuple[Prompt | None, bytes | None] = None, None

    def of(self, prompt: Prompt) -> bytes | None:
        if self._last[0] is not prompt:
            self._last = prompt, None
            with contextlib.suppress(Exception):
                self._last = prompt, cloudpickle.dumps(prompt)
        return self._last[1]


def unwrapped(answer: bytes | str) -> Candidate:
    """From what `Venue.play` returns."""
    if isinstance(answer, str):
        raise Halted(answer)
    sample, messages = cloudpickle.loads(answer)
    return Candidate(sample, lambda: messages)


class RemoteRunner(EpisodeRunner):
    """A row that cannot be sent is played here."""

    def __init__(self, stage: EpisodeContext, cast: AgentRegistry, channel: Channel) -> None:
        super().__init__(stage, cast)
        self._channel, self._number = channel, next(_hired)
        self._parcels = Parcels()

    @classmethod
    async def hire(
        cls, stage: EpisodeContext, cast: AgentRegistry, channel: Channel, kit: RunnerSpec, forced: bool
    ) -> EpisodeRunner:
        runner = cls(stage, cast, channel)
        try:
            await channel.call("runner_server.hire", runner._number, kit)
        except RollyardError as error:
            if forced:
                raise InputError(f"the agent and tools cannot be loaded in another process: {error}") from error
            log.info("episodes run in the caller's process: %s", error)
            return EpisodeRunner(stage, cast)
        return runner

    async def play(self, number: int, part: EpisodeSpec) -> Candidate:
        if (prompt := self._parcels.of(part.prompt)) is None:
            return await super().play(number, part)
        try:
            answer = await self._channel.call("runner_server.play", self._number, number, prompt, *part[1:])
        except ConnectionLost as error:
            raise Halted(str(error)) from None
        except RollyardError as error:
            return self.give_up(number, part, f"{error}; pass isolate_agent=False")
        return unwrapped(answer)

    async def progress(self) -> Progress:
        theirs = {}
        with contextlib.suppress(RollyardError):
            theirs = await self._channel.call("runner_server.progress", self._number)
        return theirs | await super().progress()

    def forget(self, number: int) -> None:
        super().forget(number)
        self._channel.tell("runner_server.forget", self._number, number)

    async def close(self) -> None:
        with contextlib.suppress(RollyardError):
            await self._channel.call("runner_server.dismiss", self._number)
        await super().close()
