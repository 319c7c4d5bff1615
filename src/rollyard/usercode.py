"""Loading a user's function from `FILE.py:FN`."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rollyard.errors import InputError, describe

_modules: dict[tuple[Path, bytes], ModuleType] = {}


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
