"""Which token's KV is in which slot: a trie with one node for each token, so any shared prefix is held once."""

import numpy as np

SCRATCH = 0  # a slot that takes the KV nobody needs


class Slots:
    """A slot that no sequence holds stays cached until room is needed. A node is never evicted before its children."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._children: dict[tuple[object, int], int] = {}
        self._keys: dict[int, tuple[object, int]] = {}
        self._holders = np.zeros(capacity + 1, np.int32)
        self._released = np.zeros(capacity + 1, np.int64)
        self._clock = 0
        self._free: list[int] = []
        self._fresh = 1

    @property
    def room(self) -> int:
        return self.capacity - self.used

    def match(self, salt: str | None, held: list[int], tokens: list[int], end: int) -> None:
        """Extend `held` over the cached tokens before `end`."""
        while len(held) < end and (slot := self._children.get((held[-1] if held else salt, tokens[len(held)]))):
            self._hold(slot, held)

    def extend(self, salt: str | None, held: list[int], token: int) -> int:
        """Add one token to `held`, given room. Returns the slot to which this step must write its KV."""
        key = (held[-1] if held else salt, token)
        if slot := self._children.get(key):
            self._hold(slot, held)
            return SCRATCH
        slot = self._children[key] = self._take()
        self._keys[slot] = key
        self._hold(slot, held)
        return slot

    def release(self, held: list[int]) -> None:
        slots = np.array(held, np.int64)
        self._holders[slots] -= 1
        self.used -= int((self._holders[slots] == 0).sum())
        self._clock += len(held)
        self._released[slots] = self._clock - np.arange(len(held))
        held.clear()

    def _hold(self, slot: int, held: list[int]) -> None:
        self.used += not self._holders[slot]
        self._holders[slot] += 1
        held.append(slot)

    def _take(self) -> int:
        if self._fresh <= self.capacity:
            self._fresh += 1
            return self._fresh - 1
        if not self._free:
            idle = np.flatnonzero(self._holders[1:] == 0) + 1
            self._free = idle[np.argsort(self._released[idle])[: self.capacity // 32 + 1]].tolist()
            for slot in self._free:
                del self._children[self._keys.pop(slot)]
        return self._free.pop()
