"""A tools file: our entries, and verl's as they are."""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import yaml

from rollyard.errors import InputError, RollyardError, describe
from rollyard.process.http_client import is_url
from rollyard.process.usercode import load_function
from rollyard.tools import verl, verl_stand_in
from rollyard.tools.base import Tool
from rollyard.tools.code import Code
from rollyard.tools.function import Function
from rollyard.tools.mcp import Mcp
from rollyard.tools.search import Search

_KINDS = ("function", "code", "search", "mcp", "class_name")
_VARIABLE = re.compile(r"\$\{(?:oc\.)?env:(\w+)(?:,\s*([^}]*))?\}")
_LIMITS = ("concurrency", "rate", "timeout_s")


def read_tools(path: Path) -> list[Tool]:
    """Paths in it start at its own folder."""
    try:
        with path.open("rb") as file:
            given = yaml.safe_load(file)
    except (OSError, yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} cannot be read as YAML: {getattr(error, 'strerror', None) or error}") from error
    entries = given.get("tools") if isinstance(given, dict) else given
    if not (isinstance(entries, list) and entries):
        raise InputError(f"{path} must hold a list under `tools:`, with entries such as `- function: FILE.py:FN`")
    tools = []
    for number, entry in enumerate(entries, 1):
        try:
            tools.append(_tool(_filled(entry), path.resolve().parent))
        except Exception as error:
            why = re.sub(r"^TypeError: \S+ got an unexpected keyword argument", "there is no setting", describe(error))
            kind = type(error) if isinstance(error, RollyardError) else InputError
            raise kind(f"{path}, tool {number}: {why}") from error
    return tools


def _filled(value: Any) -> Any:
    """With each `${env:NAME}` or `${oc.env:NAME,default}` replaced."""

    def variable(found: re.Match[str]) -> str:
        if found[1] not in os.environ and found[2] is None:
            raise InputError(f"the environment variable {found[1]} is not set")
        return os.environ.get(found[1], (found[2] or "").strip("'\""))

    if isinstance(value, dict):
        return {key: _filled(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_filled, value))
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _tool(entry: Any, folder: Path) -> Tool:
    kinds = [kind for kind in _KINDS if isinstance(entry, dict) and kind in entry]
    if len(kinds) != 1:
        raise InputError(f"it must have exactly one of the keys {', '.join(_KINDS)}")
    settings = {str(key).replace("-", "_"): value for key, value in entry.items()}
    kind, what = kinds[0], settings.pop(kinds[0])
    if not (isinstance(what, str) or (kind, type(what)) in (("code", type(None)), ("mcp", list))):
        raise InputError(f"its `{kind}` must be a string, with any settings beside it, not {what!r}")
    if kind == "function":
        return Function(load_function(str(folder / os.path.expanduser(what))), **settings)
    if kind == "code":
        return Code(what or "python", **settings)
    if kind == "search":
        return Search(what if is_url(what) else folder / os.path.expanduser(what), **settings)
    if kind == "mcp":
        return Mcp(what, **(settings | {"cwd": folder / settings.get("cwd", "")}))
    return _verl_tool(what, settings, folder)


def _verl_tool(class_name: str, settings: dict[str, Any], folder: Path) -> Tool:
    config, schema = settings.get("config") or {}, settings.get("tool_schema")
    limits = {key: settings[key] for key in _LIMITS if key in settings}
    if config.get("type", "native") != "native":
        raise InputError(f"its type is {config['type']!r}, and only `native` is known; for MCP, write `- mcp: URL`")
    if tool := verl.built_in(class_name, config, schema, limits):
        return tool
    sys.path += [place for place in (str(folder), os.getcwd()) if place not in sys.path]
    importlib.invalidate_caches()
    with verl_stand_in.importable():
        module, _, name = class_name.rpartition(".")
        if ":" in class_name:
            cls = load_function(str(folder / class_name))
        else:
            cls = getattr(importlib.import_module(module), name)
        instance = verl.build(cls, config, schema)
    return verl.VerlTool(instance, settings.get("lifecycle", config.get("lifecycle")), **limits)
