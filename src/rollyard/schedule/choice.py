"""Turns the setting `scheduler` into a policy, and into llm-d's settings if it names llm-d."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from yarl import URL

from rollyard.errors import InputError, describe
from rollyard.process.usercode import load_function
from rollyard.schedule.planner import Planner
from rollyard.schedule.policy import Policy
from rollyard.schedule.routers import LeastInFlight, PrefixHash, RoundRobin, WholeGroups

POLICIES: dict[str, Callable[[], Policy]] = {
    "rollyard": Planner,
    "round-robin": RoundRobin,
    "least-in-flight": LeastInFlight,
    "prefix-hash": PrefixHash,
    "whole-groups": WholeGroups,
}
_LLMD_MODES: dict[str, Literal["picker", "serving"]] = {"llmd-picker": "picker", "llmd-serving": "serving"}


@dataclass(frozen=True, slots=True, kw_only=True)
class LlmdConfig:
    """How to reach llm-d, from a `scheduler` of the form llmd-MODE://HOST:PORT."""

    mode: Literal["picker", "serving"]
    address: str
    endpoints: str | None
    timeout_s: float
    falls_back: bool


def choose(scheduler: str | Policy) -> tuple[Policy, LlmdConfig | None]:
    """Return the policy and llm-d's settings, if any. With llm-d, the policy is the one to fall back on."""
    if isinstance(scheduler, Policy):
        return scheduler, None
    if isinstance(scheduler, str):
        if scheduler in POLICIES:
            return POLICIES[scheduler](), None
        if scheduler.partition(":")[0] in _LLMD_MODES:
            return Planner(), _parse_llmd(scheduler)
        if ".py:" in scheduler:
            return _load_policy(scheduler), None
    others = "FILE.py:CLASS, llmd-picker://HOST:PORT or llmd-serving://HOST:PORT"
    raise InputError(f"there is no scheduler {scheduler!r}: write {', '.join(POLICIES)}, {others}")


def _load_policy(spec: str) -> Policy:
    make = load_function(spec)
    try:
        policy = make()
    except Exception as error:
        raise InputError(f"the scheduler {spec} cannot be made: {describe(error)}") from error
    if not isinstance(policy, Policy):
        raise InputError(f"the scheduler {spec} is not a rollyard.schedule.Policy")
    return policy


def _parse_llmd(text: str) -> LlmdConfig:
    try:
        url = URL(text)
        options = dict(url.query)
        timeout_s, fallback = float(options.pop("timeout_s", 10)), options.pop("fallback", "rollyard")
        endpoints = options.pop("endpoints", None)
        valid = url.host and url.port and url.path in ("", "/") and 0 < timeout_s < math.inf and not options
        if valid and fallback in ("rollyard", "error"):
            return LlmdConfig(
                mode=_LLMD_MODES[url.scheme],
                address=url.raw_authority.rpartition("@")[2],
                endpoints=endpoints,
                timeout_s=timeout_s,
                falls_back=fallback == "rollyard",
            )
    except ValueError:
        pass
    form = f"{text.partition(':')[0]}://HOST:PORT?endpoints=FILE&timeout_s=10&fallback=rollyard|error"
    raise InputError(f"the scheduler {text!r} is not of the form {form}, in which each option may be left out")
