"""Built-in values for `keep=`."""

from rollyard.types import Group


def mixed_rewards(group: Group) -> bool:
    """Drops a group whose rewards are all equal, as it gives no advantage. One with a failed sample stays."""
    return len({sample.reward for sample in group.samples}) > 1 or any(sample.error for sample in group.samples)
