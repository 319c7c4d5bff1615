"""Batches for a trainer: whole groups, started early, and never older than their bound."""

from rollyard.stream.filters import mixed_rewards
from rollyard.stream.streams import AsyncStream, Stream

__all__ = ["AsyncStream", "Stream", "mixed_rewards"]
