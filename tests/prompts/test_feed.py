"""The prefetching of prompts, as a caller of `generate` sees it."""

import asyncio
import sys

import pytest

from fake import rows
from rollyard import AsyncYard, InputError, Yard


def exit_after(count):
    yield from rows(count)
    sys.exit(3)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # the reading thread exits
@pytest.mark.parametrize("count", [0, 2])
async def test_sys_exit_in_the_prompts_is_an_error_and_the_async_yard_still_works(fake, count):
    async with AsyncYard([fake().url]) as yard, asyncio.timeout(60):
        with pytest.raises(InputError, match=r"the prompts' iterator raised SystemExit\(3\)"):
            await yard.generate(exit_after(count))
        assert [sample.error for sample in await yard.generate(rows(2))] == [None, None]


@pytest.mark.parametrize("count", [0, 2])
def test_sys_exit_in_the_prompts_reaches_the_caller_and_the_blocking_yard_still_works(fake, count):
    with Yard([fake().url]) as yard:
        with pytest.raises(SystemExit, match="3"):
            yard.generate(exit_after(count))
        assert [sample.error for sample in yard.generate(rows(2))] == [None, None]
