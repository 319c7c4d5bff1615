"""Named workloads, drawn from log-normal lengths. docs/bench.md says where each one's numbers come from."""

import math
import random
from dataclasses import dataclass

from rollyard.bench.workload import Step, Task, Workload


@dataclass(frozen=True, slots=True)
class Spread:
    median: float
    sigma: float
    most: float = math.inf

    def draw(self, rng: random.Random) -> float:
        """One that is too large is drawn again, as a data set drops its over-long prompts."""
        while (value := self.median * math.exp(rng.gauss(0, self.sigma))) > self.most:
            pass
        return value


@dataclass(frozen=True, slots=True)
class Shape:
    """`answer` and `turns` scatter from prompt to prompt, and by `within` among one prompt's samples."""

    prompt: Spread
    answer: Spread
    max_tokens: int
    within: float = 0.4
    prompts: int = 256
    turns: Spread | None = None
    given: Spread = Spread(500, 0.5)
    pause_s: Spread = Spread(1, 1, 15)
    stem_tokens: int = 0
    stems: int = 1

    def workload(self, name: str, seed: int = 0, prompts: int | None = None, n: int = 8) -> Workload:
        rng, tasks = random.Random(seed), []
        for _ in range(prompts or self.prompts):
            answer, turns = self.answer.draw(rng), self.turns.draw(rng) if self.turns else 0
            samples = [self._sample(rng, answer, turns) for _ in range(n)]
            size = self.stem_tokens + math.ceil(self.prompt.draw(rng))
            tasks.append(Task(size, samples, rng.randrange(self.stems), self.stem_tokens))
        return Workload(name, tasks, self.max_tokens)

    def _sample(self, rng: random.Random, answer: float, turns: float) -> list[Step]:
        steps: list[Step] = []
        left, most = self.max_tokens, self.turns.most if self.turns else 1
        for turn in range(max(round(min(turns * math.exp(rng.gauss(0, 0.3)), most)), 1)):
            given, pause_s = (round(self.given.draw(rng)), self.pause_s.draw(rng)) if turn else (0, 0.0)
            if given >= left:
                break
            steps.append(
                Step(min(math.ceil(answer * math.exp(rng.gauss(0, self.within))), left - given), given, pause_s)
            )
            left -= given + steps[-1].generated
        return steps


SHAPES = {
    "gsm8k": Shape(Spread(90, 0.3, 1024), Spread(600, 0.4), 1024),
    "hotpotqa": Shape(Spread(1400, 0.3, 4096), Spread(350, 0.45), 1024),
    "musique": Shape(Spread(2500, 0.25, 5120), Spread(700, 0.5), 2048),
    "quality": Shape(Spread(6000, 0.35, 7668), Spread(600, 0.45), 2048),
    "arxiv": Shape(Spread(13_500, 0.55, 24_576), Spread(520, 0.45), 2048, within=0.45),
    "scotus_xl": Shape(Spread(6750, 0.8, 24_576), Spread(495, 0.45), 2048, within=0.47),
    "geo3k": Shape(Spread(300, 0.5, 8192), Spread(300, 0.35), 256),
    "searchr1": Shape(
        Spread(40, 0.3, 1024),
        Spread(250, 0.4),
        4096,
        within=0.5,
        turns=Spread(2.5, 0.3, 4),
        given=Spread(150, 0.15),
        pause_s=Spread(0.2, 0.7, 5),
        stem_tokens=300,
    ),
    "reasoning": Shape(Spread(160, 0.4), Spread(4500, 0.7), 32_768, prompts=128),
    "agents": Shape(
        Spread(4000, 0.6, 20_000),
        Spread(160, 0.2),
        64_000,
        within=0.8,
        prompts=64,
        turns=Spread(10, 0.5, 40),
        given=Spread(1400, 0.9, 12_000),
        stem_tokens=2000,
    ),
}
