"""From what a user names to engines. Another package adds a back end in the entry point group `rollyard.engines`."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from rollyard.engines.base import Engine
from rollyard.errors import InputError, SetupError, describe, require

GROUP = "rollyard.engines"
SOURCE = re.compile(r"(prefill=|decode=)?(file|dns):(.+)", re.DOTALL)  # a list of replicas that is watched
_IN_PROCESS = {
    "local": "rollyard.engines.embedded:EmbeddedEngine",
    "vllm": "rollyard.engines.vllm.in_process:VllmEngine",
    "sglang": "rollyard.engines.sglang.in_process:SglangEngine",
}
_SERVERS = {
    None: "rollyard.engines.detect:Server",
    "vllm": "rollyard.engines.vllm.server:VllmServer",
    "sglang": "rollyard.engines.sglang.server:SglangServer",
}


class _Renamed(DeprecationWarning):
    pass


warnings.filterwarnings("default", category=_Renamed)  # Python hides deprecations from the users of a command


def make_engines(
    engines: Sequence[str | Engine], model: str | None, backend: str | None, options: Mapping[str, Any]
) -> list[Engine]:
    if backend == "sglang_async":
        warnings.warn("the name sglang_async is deprecated: use sglang", _Renamed, stacklevel=2)
        backend = "sglang"
    if not engines:
        if not model:
            raise InputError("there is nothing to generate with: pass --model, or --engine with a server's URL")
        if backend in (None, "local"):
            require("torch", "The embedded engine", "local")
            require("transformers", "The embedded engine", "local")
        return [_build(_IN_PROCESS.get(backend or "local") or _plugin(backend or ""), model, options)]
    made = [item if isinstance(item, Engine) else _server(item, backend, options) for item in engines]
    names = [engine.name for engine in made]
    if twice := [
        name for name, item in zip(names, engines, strict=True) if isinstance(item, str) and names.count(name) > 1
    ]:
        raise InputError(f"the engine {twice[0]} is given twice")
    return made


def _server(url: str, backend: str | None, options: Mapping[str, Any]) -> Engine:
    if not isinstance(url, str):
        raise InputError(f"an engine is a URL or a rollyard.engines.Engine, not {url!r}")
    if backend == "local":
        raise InputError("the local back end runs in this process, and takes no --engine")
    if SOURCE.fullmatch(url):
        raise InputError(f"{url} is a list of replicas, and only the URL of one can stand here")
    role, _, rest = url.partition("=")
    if role in ("prefill", "decode"):
        engine = _server(rest, backend, options)
        engine.role = "prefill" if role == "prefill" else "decode"
        return engine
    scheme, marked, _ = url.partition("://")
    if marked and backend is None and scheme.lower() not in ("http", "https"):
        backend = scheme
    return _build(_SERVERS.get(backend) or _plugin(backend or ""), url, options)


def _plugin(name: str) -> str:
    from importlib.metadata import entry_points

    found = {point.name: point.value for point in entry_points(group=GROUP)}
    if name not in found:
        raise InputError(f"there is no back end called {name!r}; there are {', '.join([*_IN_PROCESS, *found])}")
    return found[name]


def _build(reference: str, target: str, options: Mapping[str, Any]) -> Engine:
    try:
        engine = resolve_name(reference)(target, **options)
    except TypeError as error:
        raise InputError(f"the engine options {dict(options)} do not fit this back end: {error}") from error
    except (ImportError, AttributeError) as error:
        raise SetupError(f"the back end {reference} cannot be loaded: {describe(error)}") from error
    if not isinstance(engine, Engine):
        raise SetupError(f"the back end {reference} is not a rollyard.engines.Engine")
    return engine
