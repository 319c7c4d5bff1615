"""Built-in values for `keep=`."""

from rollyard.types import Group


def mixed_rewards(group: Group) -> bool:
    """Keep a group unless its rewards are all equal, which gives no advantage. A group with a failed sample is kept."""
    return len({sample.reward for sample in group.samples}) > 1 or any(sample.error for sample in group.samples)
