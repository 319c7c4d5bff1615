"""A flow as the caller sees it."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Self

from rollyard.batch import Batch
from rollyard.errors import RollyardError
from rollyard.rollout.stream_driver import StreamDriver

Start = Callable[[Coroutine[Any, Any, Any]], Any]  # on the yard's loop, from any thread


def _soon(start: Start, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    with contextlib.suppress(RollyardError):  # the yard is closed, and with it the flow
        start(work())


class AsyncStream:
    """Made by `AsyncYard.stream`. See docs/training.md."""

    def __init__(self, flow: StreamDriver, start: Start) -> None:
        self._flow = flow
        weakref.finalize(self, _soon, start, flow.close).atexit = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def __aiter__(self) -> AsyncIterator[Batch]:
        try:
            while isinstance(batch := await self._flow.advance(), Batch):
                yield batch
        finally:
            await self._flow.suspend()

    async def __anext__(self) -> Batch:
        if not isinstance(batch := await self._flow.advance(), Batch):
            raise StopAsyncIteration
        return batch

    async def state_dict(self) -> dict[str, Any]:
        """Where the stream is, with its finished groups and the tokens of unfinished samples. Generation goes on."""
        return await self._flow.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before the first batch, on a stream of the same prompts."""
        self._flow.load(state)

    async def close(self) -> None:
        await asyncio.shield(self._flow.close())


class Stream:
    """Made by `Yard.stream`. It is `AsyncStream` for code that blocks."""

    def __init__(self, flow: StreamDriver, start: Start) -> None:
        self._flow, self._start = flow, start
        weakref.finalize(self, _soon, start, flow.close).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        try:
            while (batch := next(self, None)) is not None:
                yield batch
        finally:
            _soon(self._start, self._flow.suspend)  # not waited for, as a collection may run this in any thread

    def __next__(self) -> Batch:
        while True:
            asked = self._start(self._flow.advance())
            try:
                step = asked.result()
            finally:
                asked.cancel()
            if step is None:
                raise StopIteration
            if isinstance(step, Batch):
                return step
            step()

    def state_dict(self) -> dict[str, Any]:
        try:
            saving = self._start(self._flow.save())
        except RollyardError:  # the yard is closed, so nothing changes any more
            return self._flow.state()
        return saving.result()  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._flow.load(state)

    def close(self) -> None:
        with contextlib.suppress(RollyardError):
            self._start(self._flow.close()).result()
