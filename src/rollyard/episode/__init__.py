"""One coroutine for each sample: its tokens, its budget and its agent."""

from rollyard.episode.episode import Agent, Episode, Halted
from rollyard.episode.stage import Rules, Stage

__all__ = ["Agent", "Episode", "Halted", "Rules", "Stage"]
