"""Loading a user's function from `FILE.py:FUNCTION`.

The file becomes a submodule of this module, with a name that encodes its path. Any process can import that name, so
the file's functions can be pickled, for example for a `spawn` process pool.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rollyard.errors import InputError, describe

__path__: list[str] = []  # makes this module a package
FILE_PREFIX = f"{__name__}.file_"
_modules: dict[tuple[Path, bytes], ModuleType] = {}


class _FileFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(FILE_PREFIX):
            return None
        file = Path(os.fsdecode(bytes.fromhex(name.removeprefix(FILE_PREFIX))))
        if str(file.parent) not in sys.path:  # so that it can import its neighbours, as a script can
            sys.path.append(str(file.parent))
        return importlib.util.spec_from_file_location(name, file)


sys.meta_path.append(_FileFinder)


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
    """Run the file, unless it has run already and has not changed since."""
    source = path.read_bytes()
    if (path, source) not in _modules:
        spec = _FileFinder.find_spec(FILE_PREFIX + os.fsencode(path).hex())
        assert spec
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except (Exception, SystemExit) as error:
            raise InputError(f"{path} failed to load: {describe(error)}") from error
        _modules[path, source] = module
    return _modules[path, source]
