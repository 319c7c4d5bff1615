"""A guess at which prompts a replica still has in its cache."""

from collections import OrderedDict

from rollyard.types import Tokens

BLOCK = 128  # tokens; a miss within one block costs little


def block_keys(prompt: Tokens) -> list[int]:
    """One key for each block, which stands for the prompt up to that block's end."""
    data, size, key, keys = prompt.tobytes(), BLOCK * prompt.itemsize, 0, []
    for start in range(0, len(data), size):
        key = hash((key, data[start : start + size]))
        keys.append(key)
    return keys


class Prefixes:
    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = max(capacity_tokens // BLOCK, 1)
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, keys: list[int]) -> int:
        for count, key in enumerate(keys):
            if key not in self._blocks:
                return count * BLOCK
        return len(keys) * BLOCK

    def add(self, keys: list[int]) -> None:
        for key in reversed(keys):  # a prompt's end is evicted before its start, as in the engines
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
