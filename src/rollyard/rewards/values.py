"""What a reward function may return."""

import math
from collections.abc import Mapping
from typing import Any

from rollyard.errors import RollyardError

Score = tuple[float | None, dict[str, Any] | None]


class RewardError(RollyardError):
    """No score could be had."""


class Raised(RewardError):
    """The function raised an exception. It may be worth another call."""


class TimedOut(RewardError):
    pass


def read_score(result: Any) -> Score:
    """A number, None for "does not apply", or a dict with `score` or `reward` and other keys to keep."""
    info = None
    if isinstance(result, Mapping):
        key = next((key for key in ("score", "reward") if key in result), None)
        if key is None:
            raise RewardError(f"the reward is a dict without 'score' or 'reward'; its keys are {list(result)}")
        result, info = result[key], {name: value for name, value in result.items() if name != key} or None
    if result is None:
        return None, info
    try:
        number = math.nan if isinstance(result, str | bytes) else float(result)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise RewardError(f"the reward is {str(result)[:80]!r}, which is not a finite number")
    return number, info
