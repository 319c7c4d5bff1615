import asyncio

import pytest


@pytest.fixture
async def advance_clock(monkeypatch):
    """Returns a function that moves the event loop's clock forward, so that a deadline passes when the test says."""
    loop = asyncio.get_running_loop()

    def advance(seconds):
        clock = loop.time
        monkeypatch.setattr(loop, "time", lambda: clock() + seconds)

    return advance
