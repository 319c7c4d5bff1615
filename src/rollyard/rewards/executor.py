"""Runs the reward calls that need nothing of the caller's process, so that it can also run in a pool's worker."""

import pickle
from typing import NamedTuple

from rollyard.rewards.calls import CopyResult, LoadedCopy, RewardCopy, ThreadCaller
from rollyard.rewards.processes import RewardProcessPool
from rollyard.rewards.programs import CodeChecker


class ExecutorConfig(NamedTuple):
    timeout_s: float
    in_threads: bool  # whether copies run in this process, and not in reward processes
    sandbox: str


class RewardExecutor:
    def __init__(self, config: ExecutorConfig) -> None:
        self._config = config
        self._processes, self._threads = RewardProcessPool(config.timeout_s), ThreadCaller(config.timeout_s)
        self._loaded: LoadedCopy | None = None
        self._code_checker: CodeChecker | None = None

    @property
    def code_checker(self) -> CodeChecker:
        self._code_checker = self._code_checker or CodeChecker(self._config.sandbox)
        return self._code_checker

    async def call(self, copy: RewardCopy | None, keywords: bytes) -> CopyResult:
        """Call a copy. None stands for the built-in reward `code`, which runs in the sandbox."""
        if copy is None:
            return CopyResult(pickle.dumps(await self.code_checker.call(pickle.loads(keywords))))
        if not self._config.in_threads:
            return await self._processes.call(copy, keywords)
        if self._loaded is None or self._loaded.copy != copy:
            self._loaded = LoadedCopy(copy)
        return await self._threads.call_copy(self._loaded, keywords)

    async def close(self) -> None:
        await self._processes.close()
        if self._code_checker:
            await self._code_checker.close()
