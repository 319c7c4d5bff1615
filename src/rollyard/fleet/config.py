"""The settings from which a fleet is made, in this process or again in another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollyard.engines.base import Engine
from rollyard.engines.registry import make_engines
from rollyard.fleet.health import Timeouts
from rollyard.schedule.choice import LlmdConfig


@dataclass(frozen=True, slots=True)
class FleetConfig:
    backend: str | None
    options: Mapping[str, Any]
    timeouts: Timeouts
    probe: bool
    llmd: LlmdConfig | None
    urls: Sequence[str | None] = ()  # by replica index; None for an engine that was given as an object
    listed: dict[str, list[str]] = field(default_factory=dict)  # the URLs that each file or DNS name last listed

    def engine(self, url: str) -> Engine:
        return make_engines([url], None, self.backend, self.options)[0]
