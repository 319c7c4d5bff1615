import asyncio
import inspect
from types import SimpleNamespace

import pytest


class Handle:
    """An object in this process, called as a Ray actor is."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        async def call(*arguments, **named):
            await asyncio.sleep(0)
            work = (
                (lambda function, *rest: function(self.target, *rest))
                if name == "__ray_call__"
                else getattr(self.target, name)
            )
            result = work(*arguments, **named)
            return await result if inspect.isawaitable(result) else result

        return SimpleNamespace(remote=lambda *arguments, **named: asyncio.ensure_future(call(*arguments, **named)))


@pytest.fixture
def handle():
    return Handle
