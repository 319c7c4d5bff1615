"""The staleness bound of a stream, as pure logic: how many groups may be open, and which make the next batch.

A group that opens once batch k has been asked for is due in batch k + staleness at the latest. For every batch, no more
groups are due by then than the batches up to it hold, so none is ever late or has to be dropped. Only batches are
counted, never versions, so a caller that skips an update is not kept waiting.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

Position = tuple[int, int]  # an epoch, and an index into its order of prompts


@dataclass(slots=True)
class StalenessWindow:
    batch_size: int
    staleness: int
    delivered: int = 0
    horizon: int = -1  # the last batch for which work may start
    due_batch: dict[Position, int] = field(default_factory=dict)  # of the open groups, earliest first
    finished: set[Position] = field(default_factory=set)

    @property
    def room(self) -> int:
        return max((self.horizon + 1 - self.delivered) * self.batch_size - len(self.due_batch), 0)

    def request_batch(self) -> None:
        """Note that the caller wants the next batch, and so has made any update that was to follow the last one."""
        self.horizon = self.delivered + self.staleness

    def open(self, position: Position) -> None:
        assert self.room
        self.due_batch[position] = self.horizon

    def drop(self, position: Position) -> None:
        del self.due_batch[position]

    def ready(self, input_ended: bool) -> list[Position]:
        """Return the groups of the next batch, or none yet. A batch can be short only when the input has ended."""
        if len(self.finished) < (min(self.batch_size, len(self.due_batch)) if input_ended else self.batch_size):
            return []
        chosen = [position for position in self.due_batch if position in self.finished][: self.batch_size]
        left, total = Counter(self.due_batch.values()) - Counter(self.due_batch[position] for position in chosen), 0
        for due in sorted(left):
            total += left[due]
            if total > (due - self.delivered) * self.batch_size:
                return []
        return chosen

    def deliver(self, positions: Sequence[Position]) -> None:
        for position in positions:
            del self.due_batch[position]
            self.finished.remove(position)
        self.delivered += 1
