"""Running totals of a yard's finished samples."""

from collections import Counter

from rollyard.types import Sample


class Counters:
    """The totals that the Prometheus page reports. The gateway also counts its responses and episodes here."""

    def __init__(self) -> None:
        self.samples: Counter[str] = Counter()  # by finish reason
        self.tool_calls: Counter[str] = Counter()  # by outcome
        self.answers: Counter[tuple[str, int]] = Counter()  # the gateway's responses, by route and status
        self.reward_sum = self.tool_s = 0.0
        self.rewards = 0
        self.open_episodes: int | None = None

    def add(self, samples: list[Sample]) -> None:
        for sample in samples:
            self.samples["error" if sample.error else sample.finish_reason] += 1
            if sample.reward is not None:
                self.reward_sum += sample.reward
                self.rewards += 1
            for use in sample.tool_calls:
                self.tool_calls[use.outcome] += 1
                self.tool_s += use.seconds
