"""Loading a user's function from `FILE.py:FN`, and calling one that blocks."""

import contextlib
import ctypes
import importlib.util
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from rollyard.errors import InputError, describe

T = TypeVar("T")
_modules: dict[tuple[Path, bytes], ModuleType] = {}


async def in_thread(work: Callable[[], T]) -> T:
    """In a thread that cannot keep the program from ending. A cancellation ends a loop in Python there; a call into C
    is only left behind."""
    import asyncio

    loop, done = asyncio.get_running_loop(), asyncio.Event()
    outcome: list[tuple[Any, Exception | None]] = []

    def run() -> None:
        try:
            outcome.append((work(), None))
        except BaseException as error:
            usable = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome.append((None, error if usable else RuntimeError(describe(error))))  # type: ignore[arg-type]
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    thread = threading.Thread(target=run, name="rollyard-call", daemon=True)
    thread.start()
    try:
        await done.wait()
    finally:
        if not outcome and thread.is_alive():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    value, error = outcome[0]
    if error:
        raise error
    return value  # type: ignore[no-any-return]


def pickled(function: Any, what: str) -> bytes:
    """By value, so that the worker need not import the caller's module, and run it again."""
    import cloudpickle

    module = sys.modules.get(getattr(function, "__module__", None) or "")
    ours = module is None or module.__name__.startswith("rollyard.")
    register = not ours and module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    try:
        if register:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(function)  # type: ignore[no-any-return]
    except Exception as error:
        raise InputError(f"{what} cannot be sent to a worker process: {describe(error)}") from error
    finally:
        if register:
            cloudpickle.unregister_pickle_by_value(module)


def source_file(spec: str) -> Path:
    return Path(spec.rpartition(":")[0]).expanduser()


def load_function(spec: str) -> Callable[..., Any]:
    path, name = source_file(spec), spec.rpartition(":")[2]
    if path.suffix != ".py" or not name.isidentifier():
        raise InputError(f"{spec!r} does not name a function: write FILE.py:FUNCTION")
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    function = getattr(_load(path.resolve()), name, None)
    if not callable(function):
        raise InputError(f"{path} has no function named {name!r}")
    return function  # type: ignore[no-any-return]


def _load(path: Path) -> ModuleType:
    """A file runs once for as long as it is unchanged, and can import its neighbours as a script can."""
    source = path.read_bytes()
    if (path, source) not in _modules:
        spec = importlib.util.spec_from_file_location(f"rollyard_user_{path.stem}", path)
        assert spec
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except (Exception, SystemExit) as error:
            raise InputError(f"{path} failed to load: {describe(error)}") from error
        _modules[path, source] = module
    return _modules[path, source]
