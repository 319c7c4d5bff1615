"""The rollout layer for reinforcement learning on language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollyard import engines, rewards, schedule, tools
    from rollyard.blocking import Yard
    from rollyard.episode import Episode
    from rollyard.errors import InputError, OutOfTokens, RollyardError, SetupError
    from rollyard.prompts import Layout
    from rollyard.ranks import SharedYard
    from rollyard.stream import AsyncStream, Stream, mixed_rewards
    from rollyard.types import Batch, Group, Prompt, Sample, Sampling, Segment, ToolCall, ToolUse, Turn
    from rollyard.weights.shipment import Update
    from rollyard.yard import AsyncYard

__version__ = "0.1.0"
__all__ = [
    "AsyncStream",
    "AsyncYard",
    "Batch",
    "Episode",
    "Group",
    "InputError",
    "Layout",
    "OutOfTokens",
    "Prompt",
    "RollyardError",
    "Sample",
    "Sampling",
    "Segment",
    "SetupError",
    "SharedYard",
    "Stream",
    "ToolCall",
    "ToolUse",
    "Turn",
    "Update",
    "Yard",
    "engines",
    "mixed_rewards",
    "rewards",
    "schedule",
    "tools",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and reward workers load neither numpy nor aiohttp."""
    if name in ("engines", "rewards", "schedule", "tools"):
        return import_module(f"rollyard.{name}")
    if name in __all__:
        for home in ("errors", "types", "prompts", "episode", "stream", "blocking", "ranks"):
            if found := getattr(import_module(f"rollyard.{home}"), name, None):
                return found
    raise AttributeError(f"module 'rollyard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
