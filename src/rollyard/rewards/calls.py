"""Calling a reward function in this process: the user's own function, or a copy that another process has sent."""

import asyncio
import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from rollyard.errors import describe
from rollyard.process.copying import NotCopyable, exact_copy, imported_own_modules
from rollyard.process.tasks import in_thread
from rollyard.process.usercode import load_function
from rollyard.rewards.values import CallNotCopyable, RewardRaised, RewardTimeout

MAX_THREADS = 16
MAX_ASYNC_CALLS = 256


class RewardOptions(NamedTuple):
    timeout_s: float
    isolate: bool | None  # the keyword `isolate_reward`
    sandbox: str
    has_text: bool  # whether there is a tokenizer
    has_workers: bool


class RewardCopy(NamedTuple):
    """A reward function as plain data."""

    source: str | bytes  # `FILE.py:FUNCTION`, or a pickle
    is_async: bool
    # Only an exact copy, which the user has not asked for, has the caller's environment variables.
    environ: dict[str, str] | None = None

    @property
    def exact(self) -> bool:
        return self.environ is not None


class CopyResult(NamedTuple):
    """What a copy returned, pickled, and which of the user's modules its process has imported afresh."""

    pickle: bytes
    own_modules: tuple[str, ...] = ()


class LoadedCopy:
    """A `RewardCopy` in the process that calls it."""

    def __init__(self, copy: RewardCopy) -> None:
        self.copy = copy
        try:
            self.function = load_function(copy.source) if isinstance(copy.source, str) else pickle.loads(copy.source)
            self._initial_state = exact_copy(self.function) if copy.exact else None
        except Exception as error:
            raise NotCopyable(f"the reward cannot be loaded in a worker process: {describe(error)}") from error

    def unpack(self, keywords: bytes) -> dict[str, Any]:
        try:
            return pickle.loads(keywords)  # type: ignore[no-any-return]
        except Exception as error:
            raise CallNotCopyable(f"the reward's arguments cannot be read in its process: {describe(error)}") from error

    def pack(self, outcome: Any) -> CopyResult:
        """Prepare a call's result or `RewardError` for the caller. Raise if the call changed an exact copy."""
        if self.copy.exact and exact_copy(self.function) != self._initial_state:
            raise NotCopyable("it changes a variable of yours")
        # Tensors go back as lists, because the caller may not have their library.
        outcome = outcome.tolist() if hasattr(outcome, "tolist") else outcome
        try:
            if self.copy.exact:  # cloudpickle would overwrite the caller's classes with their copies
                return CopyResult(pickle.dumps(outcome), imported_own_modules())
            return CopyResult(cloudpickle.dumps(outcome))
        except Exception as error:
            raise CallNotCopyable(f"the reward's result cannot be sent from its process: {describe(error)}") from error


class ThreadCaller:
    """Calls a plain function in a thread, and an async one on the event loop."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._threads, self._async_calls = asyncio.Semaphore(MAX_THREADS), asyncio.Semaphore(MAX_ASYNC_CALLS)

    async def call(self, function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
        is_async = inspect.iscoroutinefunction(function)
        work = functools.partial(function, **keywords)
        async with self._async_calls if is_async else self._threads:
            deadline = asyncio.timeout(self._timeout_s)
            try:
                async with deadline:
                    result = work() if is_async else await in_thread(work, interrupt=True)
                    return await result if inspect.isawaitable(result) else result
            except (Exception, SystemExit) as error:
                if deadline.expired():
                    raise RewardTimeout from error
                hint = "; pass isolate_reward=True" if "only works in main thread" in str(error) else ""
                raise RewardRaised(describe(error) + hint) from error

    async def call_copy(self, loaded: LoadedCopy, keywords: bytes) -> CopyResult:
        arguments = loaded.unpack(keywords)
        try:
            return loaded.pack(await self.call(loaded.function, arguments))
        except (RewardRaised, RewardTimeout) as error:
            return loaded.pack(error)
