"""Reward calls in this process, for a function that uses the caller's own objects."""

import asyncio
import dis
import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

from rollyard.errors import describe
from rollyard.process.usercode import in_thread
from rollyard.rewards.values import Raised, TimedOut

THREADS = 16
_CONSTANTS = (type(None), bool, int, float, str, bytes, re.Pattern, types.ModuleType, types.BuiltinFunctionType)


def is_self_contained(value: Any, seen: frozenset[int] = frozenset(), home: str | None = None) -> bool:
    """Whether a copy of a function in another process would do the same: it reaches nothing that can change."""
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | None)
    if isinstance(value, _CONSTANTS) or id(value) in seen:
        return True
    if isinstance(value, tuple | frozenset):
        return all(is_self_contained(item, seen, home) for item in value)
    if isinstance(value, type):
        return home is not None and value.__module__ != home
    if not isinstance(value, types.FunctionType):
        return False
    if home is not None and value.__module__ != home:
        return True  # a library's function, which the other process imports too
    codes, reached = [value.__code__], [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for code in codes:
        codes += [item for item in code.co_consts if isinstance(item, types.CodeType)]
        for op in dis.get_instructions(code):
            if op.opname == "STORE_GLOBAL" or (op.opname == "STORE_DEREF" and op.argval in value.__code__.co_freevars):
                return False
            if op.opname == "LOAD_GLOBAL":
                reached.append(value.__globals__.get(op.argval))
    try:
        reached += [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:
        return False
    inside = seen | {id(value)}
    return not vars(value) and all(is_self_contained(item, inside, value.__module__) for item in reached)


class Threads:
    """An async function runs on the loop, and a plain one in a thread. A crash of the interpreter is not survived."""

    def __init__(self, function: Callable[..., Any], is_async: bool, timeout_s: float) -> None:
        self._function, self._is_async, self._timeout_s = function, is_async, timeout_s
        self._room = asyncio.Semaphore(256 if is_async else THREADS)

    async def call(self, keywords: dict[str, Any]) -> Any:
        async with self._room:
            limit = asyncio.timeout(self._timeout_s)
            try:
                async with limit:
                    work = functools.partial(self._function, **keywords)
                    result = work() if self._is_async else await in_thread(work)
                    return await result if inspect.isawaitable(result) else result
            except (Exception, SystemExit) as error:
                raise TimedOut() if limit.expired() else Raised(describe(error)) from error

    async def close(self) -> None:
        pass
