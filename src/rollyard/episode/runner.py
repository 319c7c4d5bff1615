"""Running the episodes of one `generate` call or stream in this process."""

import asyncio

from rollyard.episode.agents import AgentRegistry
from rollyard.episode.context import EpisodeContext
from rollyard.episode.episode import Episode, Halted
from rollyard.episode.turns import EpisodeSpec, SavedTurns
from rollyard.errors import describe
from rollyard.rewards.signatures import Candidate


class EpisodeRunner:
    """Runs episodes, and knows each by the caller's number from `run` until `forget`."""

    def __init__(self, context: EpisodeContext, agents: AgentRegistry) -> None:
        self.context, self.agents = context, agents
        self._episodes: dict[int, Episode] = {}

    async def run(self, number: int, spec: EpisodeSpec) -> Candidate:
        """Run an episode to its end. A failure is the sample's `error`; only `Halted` and cancellation are raised."""
        episode = self._episodes[number] = Episode(self.context, spec)
        try:
            sample = await episode._run(self.agents.agent(spec.prompt))
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, Halted | KeyboardInterrupt | GeneratorExit) or (task and task.cancelling()):
                raise
            sample = episode._to_sample(f"the agent failed with {describe(error)}")  # such as its own cancellation
        return Candidate(sample, lambda: episode.messages)

    def fail(self, number: int, spec: EpisodeSpec, error: str) -> Candidate:
        """Return the sample with this error, and with the tokens that it has in this process."""
        episode = self._episodes.get(number) or Episode(self.context, spec)
        return Candidate(episode._to_sample(error), lambda: episode.messages)

    async def progress(self) -> dict[int, SavedTurns]:
        """Return every episode's turns so far, the running ones included. The episodes go on."""
        running = {number: episode._turns.running() for number, episode in self._episodes.items()}
        partial = await self.context.fleet.peek([id for keys in running.values() for id in keys])
        progress = {}
        for number, episode in self._episodes.items():
            keys = running.get(number, {})
            progress[number] = episode._turns.saved({key: partial[id] for id, key in keys.items() if partial.get(id)})
        return progress

    def forget(self, number: int) -> None:
        self._episodes.pop(number, None)

    async def renew_copies(self) -> None:
        """Send the present agents and tools to whichever process runs copies of them."""

    async def flush(self) -> None:
        """Wait until the first requests of the episodes that have begun have reached the fleet."""
        await self.context.fleet.flush()

    async def close(self) -> None:
        await self.context.close()
