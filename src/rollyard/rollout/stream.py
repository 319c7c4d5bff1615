"""The public side of a stream: its iterators, for async code and for code that blocks, and a filter for `keep=`."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Self

from rollyard.batch.batch import Batch
from rollyard.errors import RollyardError
from rollyard.rollout.stream_driver import StreamDriver
from rollyard.types import Closing, Group

Submit = Callable[[Coroutine[Any, Any, Any]], Any]  # starts a coroutine on the yard's loop, from any thread


def _in_background(submit: Submit, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    with contextlib.suppress(RollyardError):  # the yard is closed, and with it the stream
        submit(work())


class AsyncStream:
    """An async iterator of batches, which `AsyncYard.stream` returns. See docs/training.md."""

    def __init__(self, driver: StreamDriver, submit: Submit) -> None:
        self._driver = driver
        weakref.finalize(self, _in_background, submit, driver.close).atexit = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def __aiter__(self) -> AsyncIterator[Batch]:
        try:
            while isinstance(batch := await self._driver.advance(), Batch):
                yield batch
        finally:
            await self._driver.suspend()

    async def __anext__(self) -> Batch:
        if not isinstance(batch := await self._driver.advance(), Batch):
            raise StopAsyncIteration
        return batch

    async def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint, with the finished groups and the tokens of unfinished samples. Generation goes on."""
        return await self._driver.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a checkpoint. Call this before the first batch, on a stream of the same prompts."""
        self._driver.load(state)

    async def close(self) -> None:
        await asyncio.shield(self._driver.close())


class Stream(Closing):
    """An iterator of batches, which `Yard.stream` returns. It has the methods of `AsyncStream`, but they block."""

    def __init__(self, driver: StreamDriver, submit: Submit) -> None:
        self._driver, self._submit = driver, submit
        weakref.finalize(self, _in_background, submit, driver.close).atexit = False

    def __iter__(self) -> Iterator[Batch]:
        try:
            while (batch := next(self, None)) is not None:
                yield batch
        finally:
            _in_background(self._submit, self._driver.suspend)  # the garbage collector may run this in any thread

    def __next__(self) -> Batch:
        while True:
            advancing = self._submit(self._driver.advance())
            try:
                step = advancing.result()
            finally:
                advancing.cancel()
            if step is None:
                raise StopIteration
            if isinstance(step, Batch):
                return step
            step()

    def state_dict(self) -> dict[str, Any]:
        try:
            saving = self._submit(self._driver.save())
        except RollyardError:  # the yard is closed, so nothing changes any more
            return self._driver.state()
        return saving.result()  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._driver.load(state)

    def close(self) -> None:
        with contextlib.suppress(RollyardError):
            self._submit(self._driver.close()).result()


def mixed_rewards(group: Group) -> bool:
    """Keep a group unless its rewards are all equal, which gives no advantage. A group with a failed sample is kept."""
    return len({sample.reward for sample in group.samples}) > 1 or any(sample.error for sample in group.samples)
