"""Makes rollyard the scheduler of verl's rollouts, given this override:

`+actor_rollout_ref.rollout.agent.agent_loop_manager_class=rollyard.integrations.verl.AgentLoopManager`
"""

from typing import TYPE_CHECKING, Any

from rollyard.integrations.versions import check_release

if TYPE_CHECKING:
    from rollyard.integrations.verl.manager import AgentLoopManager

__all__ = ["AgentLoopManager"]


def __getattr__(name: str) -> Any:
    """Import the manager on first use, so that the scheduler's process needs neither verl nor torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_release("verl", "0.9.1", "0.10")
    from rollyard.integrations.verl.manager import AgentLoopManager

    return AgentLoopManager
