"""How many groups may be open, and which make the next batch. Pure.

A group that opens once batch k has been asked for is due in batch k + staleness at the latest. For every batch, no more
groups are due by then than the batches up to it hold, so none is ever late or has to be dropped. Only batches are
counted, never versions, so a caller that skips an update is not kept waiting.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

Place = tuple[int, int]  # an epoch, and a position in its order


@dataclass(slots=True)
class StalenessWindow:
    size: int
    staleness: int
    delivered: int = 0
    horizon: int = -1  # the last batch for which work may start
    dues: dict[Place, int] = field(default_factory=dict)  # of the open groups, earliest first
    finished: set[Place] = field(default_factory=set)

    @property
    def room(self) -> int:
        return max((self.horizon + 1 - self.delivered) * self.size - len(self.dues), 0)

    def ask(self) -> None:
        """The caller wants the next batch, so it has made any update that was to follow the last."""
        self.horizon = self.delivered + self.staleness

    def open(self, place: Place) -> None:
        assert self.room
        self.dues[place] = self.horizon

    def drop(self, place: Place) -> None:
        del self.dues[place]

    def ready(self, ended: bool) -> list[Place]:
        """The next batch, or nothing yet. Only when the input has ended can one be short."""
        if len(self.finished) < (min(self.size, len(self.dues)) if ended else self.size):
            return []
        chosen = [place for place in self.dues if place in self.finished][: self.size]
        left, total = Counter(self.dues.values()) - Counter(self.dues[place] for place in chosen), 0
        for due in sorted(left):
            total += left[due]
            if total > (due - self.delivered) * self.size:
                return []
        return chosen

    def deliver(self, places: Sequence[Place]) -> None:
        for place in places:
            del self.dues[place]
            self.finished.remove(place)
        self.delivered += 1
