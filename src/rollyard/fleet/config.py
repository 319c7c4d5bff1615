"""How to make a fleet, in this process or again in another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollyard.engines.base import Engine
from rollyard.engines.registry import make_engines
from rollyard.fleet.stalls import Timeouts
from rollyard.schedule.choice import Llmd


@dataclass(frozen=True, slots=True)
class FleetConfig:
    backend: str | None
    options: Mapping[str, Any]
    timeouts: Timeouts
    probe: bool
    llmd: Llmd | None
    urls: Sequence[str | None] = ()  # of each replica; None for one that is an object
    listed: dict[str, list[str]] = field(default_factory=dict)  # what each file or DNS name gave

    def engine(self, url: str) -> Engine:
        return make_engines([url], None, self.backend, self.options)[0]
