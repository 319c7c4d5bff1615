"""One coroutine for each sample: its tokens, its budget and its agent."""

from rollyard.episode.context import EpisodeContext, EpisodeOptions
from rollyard.episode.episode import Agent, Episode, Halted, SingleTurnAgent

__all__ = ["Agent", "Episode", "EpisodeContext", "EpisodeOptions", "Halted", "SingleTurnAgent"]
