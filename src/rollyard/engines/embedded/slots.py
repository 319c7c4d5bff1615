"""The embedded engine's prefix cache, which maps tokens to the slots of the KV pool."""

import numpy as np

SCRATCH = 0  # the slot that takes the KV of a token that is cached already


class SlotTrie:
    """A trie with one slot for each token, so that a shared prefix is stored once. `held` is a sequence's slots.

    A slot that no sequence holds stays cached until it is needed. A node is never evicted before its children.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._children: dict[tuple[object, int], int] = {}  # (parent slot or cache salt, token) to slot
        self._keys: dict[int, tuple[object, int]] = {}
        self._ref_counts = np.zeros(capacity + 1, np.int32)
        self._released_at = np.zeros(capacity + 1, np.int64)
        self._clock = 0
        self._free = iter(range(1, capacity + 1))

    @property
    def available(self) -> int:
        return self.capacity - self.used

    def match(self, salt: str | None, held: list[int], tokens: list[int], end: int) -> None:
        """Extend `held` over the cached tokens before `end`."""
        while len(held) < end and (slot := self._children.get((held[-1] if held else salt, tokens[len(held)]))):
            self._hold(slot, held)

    def extend(self, salt: str | None, held: list[int], token: int) -> int:
        """Add one token to `held`. A slot must be available. Return the slot to which this step must write its KV."""
        key = (held[-1] if held else salt, token)
        if slot := self._children.get(key):
            self._hold(slot, held)
            return SCRATCH
        slot = self._children[key] = self._allocate()
        self._keys[slot] = key
        self._hold(slot, held)
        return slot

    def release(self, held: list[int]) -> None:
        slots = np.array(held, np.int64)
        self._ref_counts[slots] -= 1
        self.used -= int((self._ref_counts[slots] == 0).sum())
        self._clock += len(held)
        self._released_at[slots] = self._clock - np.arange(len(held))
        held.clear()

    def _hold(self, slot: int, held: list[int]) -> None:
        self.used += not self._ref_counts[slot]
        self._ref_counts[slot] += 1
        held.append(slot)

    def _allocate(self) -> int:
        if slot := next(self._free, None):
            return slot
        idle = np.flatnonzero(self._ref_counts[1:] == 0) + 1
        evicted: list[int] = idle[np.argsort(self._released_at[idle])[: self.capacity // 32 + 1]].tolist()
        for slot in evicted:
            del self._children[self._keys.pop(slot)]
        self._free = iter(evicted)
        return next(self._free)
