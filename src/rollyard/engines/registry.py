"""Builds engines from URLs and back end names. Other packages add back ends through entry points."""

import re
import warnings
from collections.abc import Mapping, Sequence
from importlib import metadata
from pkgutil import resolve_name
from typing import Any

from rollyard.engines.base import Engine
from rollyard.errors import InputError, SetupError, describe, require

ENTRY_POINT_GROUP = "rollyard.engines"
SOURCE = re.compile(r"(prefill=|decode=)?(file|dns):(.+)", re.DOTALL)  # a list of replicas that is watched
_IN_PROCESS = {
    "local": "rollyard.engines.embedded.engine:EmbeddedEngine",
    "vllm": "rollyard.engines.vllm.in_process:VllmEngine",
    "sglang": "rollyard.engines.sglang.in_process:SglangEngine",
}
_SERVERS = {
    None: "rollyard.engines.delegating:DetectedServer",
    "vllm": "rollyard.engines.vllm.server:VllmServer",
    "sglang": "rollyard.engines.sglang.server:SglangServer",
}
# Python hides deprecations from the users of a command.
warnings.filterwarnings("default", "the name sglang_async", DeprecationWarning)


def make_engines(
    engines: Sequence[str | Engine], model: str | None, backend: str | None, options: Mapping[str, Any]
) -> list[Engine]:
    """Return an engine for each item, or one engine in this process if there are no items."""
    if backend == "sglang_async":
        warnings.warn("the name sglang_async is deprecated: use sglang", DeprecationWarning, stacklevel=2)
        backend = "sglang"
    if not engines:
        if not model:
            raise InputError("there is nothing to generate with: pass --model, or --engine with a server's URL")
        if backend in (None, "local"):
            require("torch", "The embedded engine", "local")
            require("transformers", "The embedded engine", "local")
        return [_build(_IN_PROCESS.get(backend or "local") or _find_plugin(backend or ""), model, options)]
    built = [item if isinstance(item, Engine) else _make_server(item, backend, options) for item in engines]
    names = [engine.name for engine in built]
    for name, item in zip(names, engines, strict=True):
        if isinstance(item, str) and names.count(name) > 1:
            raise InputError(f"the engine {name} is given twice")
    return built


def _make_server(url: str, backend: str | None, options: Mapping[str, Any]) -> Engine:
    if not isinstance(url, str):
        raise InputError(f"an engine is a URL or a rollyard.engines.Engine, not {url!r}")
    if backend == "local":
        raise InputError("the local back end runs in this process, and takes no --engine")
    if SOURCE.fullmatch(url):
        raise InputError(f"{url} is a list of replicas, and only the URL of one can stand here")
    role, _, rest = url.partition("=")
    if role in ("prefill", "decode"):
        engine = _make_server(rest, backend, options)
        engine.role = "prefill" if role == "prefill" else "decode"
        return engine
    scheme, separator, _ = url.partition("://")
    if separator and backend is None and scheme.lower() not in ("http", "https"):
        backend = scheme
    return _build(_SERVERS.get(backend) or _find_plugin(backend or ""), url, options)


def _find_plugin(name: str) -> str:
    plugins = {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    if name not in plugins:
        raise InputError(f"there is no back end called {name!r}; there are {', '.join([*_IN_PROCESS, *plugins])}")
    return plugins[name]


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
