"""What a reward function may return, and the ways in which a call of it can fail."""

import math
from collections.abc import Mapping
from typing import Any

from rollyard.errors import RollyardError

Score = tuple[float | None, dict[str, Any] | None]


class RewardError(RollyardError):
    """A sample could not be scored."""


class RewardRaised(RewardError):
    """The reward function raised an exception, so another call may succeed."""


class RewardTimeout(RewardError):
    """The reward function ran past its time limit."""


class CallNotCopyable(RewardError):
    """This one call cannot be made in another process, for example because its arguments cannot be pickled."""


def read_score(result: Any) -> Score:
    """Read a number, None for "does not apply", or a dict with `score` or `reward` and other keys to keep."""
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
