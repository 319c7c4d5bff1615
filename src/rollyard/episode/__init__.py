"""The state of one sample: its tokens, its budget, and the agent that drives it."""

from rollyard.episode.context import EpisodeContext, EpisodeOptions
from rollyard.episode.episode import Agent, Episode, Halted, SingleTurnAgent

__all__ = ["Agent", "Episode", "EpisodeContext", "EpisodeOptions", "Halted", "SingleTurnAgent"]
