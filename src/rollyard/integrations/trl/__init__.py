"""rollyard under TRL: `Rollouts` for `GRPOTrainer`, and `RolloutLoop` and a trainer for its asynchronous form."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollyard.integrations.versions import check_release

if TYPE_CHECKING:
    from rollyard.integrations.trl.asynchronous import AsyncGRPOTrainer, RolloutLoop
    from rollyard.integrations.trl.rollouts import Rollouts

__all__ = ["AsyncGRPOTrainer", "RolloutLoop", "Rollouts"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_release("trl", "1.20.0", "1.21")
    return getattr(import_module(f"{__name__}.{'rollouts' if name == 'Rollouts' else 'asynchronous'}"), name)
