"""Gives samples their rewards. Whatever goes wrong becomes that sample's error, and never a score."""

import asyncio
import contextlib
import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from importlib.util import find_spec
from typing import Any

from rollyard import rewards
from rollyard.errors import InputError, describe, require
from rollyard.process.usercode import load_function, pickled
from rollyard.prompts.layout import Unusable
from rollyard.rewards.processes import CannotMove, Processes
from rollyard.rewards.programs import Judge
from rollyard.rewards.signatures import Candidate, Signature
from rollyard.rewards.threads import Threads, is_self_contained
from rollyard.rewards.values import Raised, RewardError, TimedOut, read_score
from rollyard.types import Prompt, Sample

log = logging.getLogger("rollyard")
Reward = str | Callable[..., Any]
Elsewhere = Callable[[str | None, dict[str, Any]], Awaitable[Any]]  # as `Scorer.call`
ATTEMPTS = 3
# A row's `data_source`, in lower case, and the reward that it selects. The first match counts.
_SOURCES = (
    (r"gsm8k", "gsm8k"),
    (r"(^|[^a-z])f1$", "f1"),
    (
        r"^exact_match$|^em$|^string_matcher$|^searchr1|hotpot|musique|triviaqa|popqa|2wiki|bamboogle|^nq$",
        "exact_match",
    ),
    (r"(^|[^a-z])math|numina|^aime|/aime|^amc|dapo|deepscaler|geometry3k|olympiad", "math"),
    (r"^code(_stdio)?$|code_?contests|codeforces|(^|/)(apps|taco)$|livecodebench|mbpp", "code"),
)


class _Function:
    """One reward, and the place where it runs."""

    def __init__(self, reward: Reward, timeout_s: float, isolate: bool | None, sandbox: str) -> None:
        if isinstance(reward, str) and ":" not in reward:
            if reward not in rewards.__all__:
                raise InputError(f"there is no reward {reward!r}: use {', '.join(rewards.__all__)} or FILE.py:FUNCTION")
            reward = getattr(rewards, reward)
        self.function = function = load_function(reward) if isinstance(reward, str) else reward
        self.name = reward if isinstance(reward, str) else getattr(function, "__name__", type(function).__name__)
        self.signature = Signature(function, self.name)
        self.built_in = any(function is getattr(rewards, name) for name in rewards.__all__)
        if function is rewards.math and not find_spec("math_verify"):  # only its workers need to import it
            require("math_verify", "The math reward", "math")
        is_async = inspect.iscoroutinefunction(function)
        self._here = Threads(function, is_async, timeout_s)
        self._place: Threads | Processes | Judge | None = self._here
        self._must_move = bool(isolate) or isinstance(reward, str)
        if function is rewards.code:
            self._place = Judge(sandbox)
        elif self.built_in and function is not rewards.math:
            self._place = None  # these take microseconds, and time linear in the text
        elif isolate is not False and isinstance(reward, str):
            self._place = Processes(reward, is_async, timeout_s)
        elif isolate or (isolate is None and (self.built_in or is_self_contained(function))):
            self._place = Processes(pickled(function, "the reward"), is_async, timeout_s)
        alike = isolate is False and (isinstance(reward, str) or is_self_contained(function))
        self.portable = bool(self._place and (self._place is not self._here or alike))

    def check(self, answer: Any) -> None:
        if self.built_in and answer is None:
            raise Unusable(f"it has no answer for the reward {self.name}: name its column with --answer-column")
        if isinstance(self._place, Judge):
            self._place.check(answer)

    async def call(self, keywords: dict[str, Any]) -> Any:
        if self._place is None:
            return self.function(**keywords)
        for attempt in range(1, ATTEMPTS):
            try:
                return await self._place.call(keywords)
            except CannotMove:
                if self._must_move:
                    raise
                await self._place.close()
                self._place = self._here
            except Raised:  # a scoring service may have had a bad moment
                await asyncio.sleep(0 if self.built_in else 0.2 * attempt**2)
        return await self._place.call(keywords)

    async def close(self) -> None:
        if self._place:
            await self._place.close()


class Scorer:
    """Without a `reward`, a row's `data_source` chooses a built-in one."""

    def __init__(
        self, reward: Reward | None, timeout_s: float, isolate: bool | None, has_text: bool, sandbox: str
    ) -> None:
        if not (isinstance(timeout_s, int | float) and 0 < timeout_s < 1e9):
            raise InputError(f"the reward's time limit must be a positive number of seconds, not {timeout_s!r}")
        self._timeout_s, self._isolate, self._has_text, self._sandbox = timeout_s, isolate, has_text, sandbox
        self._given = None if reward is None else _Function(reward, timeout_s, isolate, sandbox)
        self._by_source: dict[str, _Function | None] = {}
        self._by_name: dict[str, _Function] = {}
        if self._given and self._given.built_in and not has_text:
            raise InputError(f"the reward {self._given.name} reads text, which needs a tokenizer: pass --model")
        self.per_group = bool(self._given and self._given.signature.per_group)
        self._reward = reward
        self.elsewhere: Elsewhere | None = None

    def arguments(self) -> tuple[Any, ...]:
        """For a scorer in a worker, to which `elsewhere` can then lead. A function is there as its pickle."""
        reward: Any = self._reward if self._given and self._given.portable else None
        source = pickled(reward, "the reward") if callable(reward) else reward
        return source, self._timeout_s, self._isolate, self._has_text, self._sandbox

    async def call(self, name: str | None, keywords: dict[str, Any]) -> Any:
        """The given reward, or the built-in one of this name."""
        function = self._built_in(name) if name else self._given
        assert function
        return await function.call(keywords)

    def check(self, prompt: Prompt) -> None:
        """Refuse a row that could not be scored, before anything is generated for it."""
        for function, answer in self._plan(prompt):
            function.check(answer)

    def wants(self, prompt: Prompt) -> bool:
        return bool(self._given or (prompt.data_source and self._plan(prompt)))

    async def score(self, prompt: Prompt, candidates: Sequence[Candidate]) -> None:
        """One sample, or a whole group if `per_group`. One that failed, or that its agent scored, is left alone."""
        candidates = [c for c in candidates if c.sample.error is None and c.sample.reward is None]
        for function, answer in self._plan(prompt) if candidates else ():
            try:
                keywords = function.signature.keywords(prompt, candidates)
                if function.built_in:
                    keywords["answer"] = answer
                    if candidates[0].sample.tool_calls:  # what a tool said, or was told, is not the model's answer
                        keywords["text"] = candidates[0].last_turn()
                results = function.signature.scores(await self._call(function, keywords), len(candidates))
            except Exception as error:
                results = [error] * len(candidates)
            for candidate, result in zip(candidates, results, strict=True):
                self._settle(candidate.sample, function, result)

    def warn_of_unscored(self) -> None:
        if unscored := [source for source, function in self._by_source.items() if function is None]:
            why = "matches no built-in reward" if self._has_text else "needs a tokenizer (--model) to be scored"
            log.warning("the data_source %r %s, so its rewards are null; --reward names one", unscored[0], why)

    async def close(self) -> None:
        await asyncio.gather(*(function.close() for function in (self._given, *self._by_name.values()) if function))

    async def _call(self, function: _Function, keywords: dict[str, Any]) -> Any:
        if self.elsewhere and function.portable:
            with contextlib.suppress(CannotMove):
                return await self.elsewhere(None if function is self._given else function.name, keywords)
        return await function.call(keywords)

    def _built_in(self, name: str) -> _Function:
        if name not in self._by_name:
            self._by_name[name] = _Function(name, self._timeout_s, self._isolate, self._sandbox)
        return self._by_name[name]

    def _settle(self, sample: Sample, function: _Function, result: Any) -> None:
        try:
            if isinstance(result, Exception):
                raise result
            reward, info = read_score(result)
        except TimedOut:
            fault = f"the reward {function.name} timed out after {self._timeout_s:g} s"
        except Exception as error:
            known = isinstance(error, RewardError) and not isinstance(error, Raised)
            fault = str(error) if known else f"the reward {function.name} failed with {describe(error)}"
        else:
            if sample.error is None:  # open-instruct adds up the scores of a row's several verifiers
                sample.reward = reward if reward is None or sample.reward is None else sample.reward + reward
                sample.reward_info = (sample.reward_info or {}) | (info or {}) or None
            return
        sample.reward, sample.error = None, f"row {sample.row}: {fault}"

    def _plan(self, prompt: Prompt) -> list[tuple[_Function, Any]]:
        sources, answer = prompt.data_source, prompt.answer
        if self._given:
            return [(self._given, answer)]
        paired = isinstance(sources, list) and isinstance(answer, list) and len(answer) == len(sources)
        names = sources if isinstance(sources, list) else [sources] if sources else []
        functions = [self._for_source(str(name)) for name in names]
        if not all(functions):
            return []
        return [(function, answer[i] if paired else answer) for i, function in enumerate(functions) if function]

    def _for_source(self, source: str) -> _Function | None:
        if source not in self._by_source:
            name = next((name for pattern, name in _SOURCES if re.search(pattern, source.lower())), None)
            self._by_source[source] = self._built_in(name) if name and self._has_text else None
        return self._by_source[source]
