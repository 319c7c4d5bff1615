"""Copying a user's function to another process.

The rule is that a function gives the result that a direct call would give, unless the user asks for a copy.
`requested_copy` makes the copy that the user asked for. rollyard makes a copy unasked only through `exact_copy`, which
holds the current value of every variable that the function uses in the user's own modules, or is refused.
"""

import contextlib
import functools
import inspect
import io
import os
import pickle
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import cloudpickle

from rollyard.errors import InputError, RollyardError, describe
from rollyard.process.usercode import FILE_PREFIX

MAX_EXACT_BYTES = 1 << 20  # an exact copy is made again and again, so it must be small
_INSTALLED = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_DATA_PACKAGES = sys.stdlib_module_names | {"numpy"}  # whose objects mean the same after pickling, or refuse it
_CODE = (types.FunctionType, types.ModuleType, type)
_LOOKUPS = frozenset({"globals", "modules"})  # `globals()` and `sys.modules` reach variables that no pickle holds
_STARTUP_MODULES = frozenset(sys.modules)
_registry_lock = threading.RLock()


class NotCopyable(RollyardError):
    """A copy in another process might not do what a direct call does. The message says why."""


def is_own_module(name: str) -> bool:
    """Whether a module that is loaded here is the user's code, and not the standard library or an installed package."""
    if name.startswith("_"):  # libraries generate modules with such names
        return name == "__main__"
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    is_installed = file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file
    return os.path.isabs(file) and not is_installed


def imported_own_modules() -> tuple[str, ...]:
    """In a child process, return the user's modules that it has imported afresh, without the caller's values."""
    return _own_modules(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _own_modules(count: int) -> tuple[str, ...]:
    return tuple(filter(is_own_module, sys.modules.keys() - _STARTUP_MODULES))


def requested_copy(value: Any, what: str) -> bytes:
    """Pickle a value with its own module by value, so that the other process need not run that module again."""
    try:
        with _by_value() as register:
            if home := _home(value):
                register(home)
            return cloudpickle.dumps(value)  # type: ignore[no-any-return]
    except Exception as error:
        raise InputError(f"{what} cannot be sent to a worker process: {describe(error)}") from error


def exact_copy(function: Callable[..., Any], *, allow_variables: bool = True) -> bytes:
    """Pickle a function with all of the user's code and variables that it reaches, or raise `NotCopyable`.

    Whoever calls the copy must check that the call changed none of them. Where that is not possible, pass
    `allow_variables=False`, which accepts only a function that uses no variable at all.
    """
    if not isinstance(function, types.FunctionType):
        raise NotCopyable("it is a method or an object")
    buffer = _LimitedBuffer()
    try:
        with _by_value() as register:
            _ExactPickler(buffer, function, register, allow_variables).dump(function)
    except Exception as error:
        raise NotCopyable(describe(error)) from error
    return buffer.getvalue()


def _home(value: Any) -> str | None:
    """Return the name of the module that defines a value, unless that is one of rollyard's."""
    name = getattr(value, "__module__", None) or ""
    is_ours = name.startswith("rollyard.") and not name.startswith(FILE_PREFIX)
    return None if is_ours else name


@contextlib.contextmanager
def _by_value() -> Iterator[Callable[[str], None]]:
    """Yield a function that makes cloudpickle send a module's contents by value, until the block ends."""

    def register(name: str) -> None:
        if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])

    with _registry_lock, contextlib.ExitStack() as stack:
        yield register


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_EXACT_BYTES:
            raise NotCopyable(f"it uses more than {MAX_EXACT_BYTES >> 20} MiB of data")
        return super().write(data)


class _ExactPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, root: Any, register: Callable[[str], None], allow_variables: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._root, self._register, self._allow_variables = root, register, allow_variables

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CODE):
            module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if module == _home(self._root) or is_own_module(module):
                if not (self._allow_variables or isinstance(value, types.FunctionType)):
                    raise NotCopyable(f"it uses {value.__name__}")
                self._register(module)
        elif isinstance(value, types.CodeType):
            imports_own = not self._allow_variables and any(map(is_own_module, value.co_names))
            if imports_own or not _LOOKUPS.isdisjoint(value.co_names):
                raise NotCopyable(f"{value.co_name} looks up variables while it runs")
        elif isinstance(value, functools._lru_cache_wrapper) and is_own_module(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif _is_third_party(type(value)):
            raise NotCopyable(f"it uses a {type(value).__name__} object")
        reduced = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            _, slots = reduced[2]  # the state that cloudpickle sends with a function
            self._check_variables(value, slots["__globals__"])
        return reduced

    def _check_variables(self, function: types.FunctionType, used_globals: dict[str, Any]) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables = used_globals | vars(function) | {name: cell.cell_contents for name, cell in cells}
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not self._allow_variables and (names := [name for name, value in variables.items() if not _is_code(value)]):
            raise NotCopyable(f"it uses the variable {names[0]}")
        # A list or a dict that the function itself holds is usually there to be filled, so a copy is not even tried.
        if function is self._root or not self._allow_variables:
            for value in (*variables.values(), *defaults):
                if not isinstance(value, Hashable):
                    raise NotCopyable(f"it uses a {type(value).__name__} of yours")


def _is_code(value: Any) -> bool:
    return isinstance(value, _CODE) or (inspect.isbuiltin(value) and inspect.ismodule(value.__self__))


def _is_third_party(kind: type) -> bool:
    module = kind.__module__
    return module in sys.modules and not is_own_module(module) and module.partition(".")[0] not in _DATA_PACKAGES


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)  # type: ignore[no-any-return]
