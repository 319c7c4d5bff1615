"""Which prompts begin alike, and which replicas hold or have cached each beginning."""

from collections import OrderedDict
from dataclasses import dataclass, field

from rollyard.types import Tokens

BLOCK = 128  # tokens; a miss within one block costs little
REMEMBERED_BLOCKS = 1 << 18


@dataclass(slots=True, eq=False)
class Prefix:
    """A prompt up to some block. It exists only where a prompt ends, or where two have been seen to part."""

    tokens: int
    groups: int = 0  # open groups that begin with it
    holders: dict[int, int] = field(default_factory=dict)  # for each replica, the samples or groups there that use it
    released: dict[int, float] = field(default_factory=dict)  # each replica's `churn` when its last holder left

    def hold(self, replica: int) -> bool:
        """Whether it is the first holder there."""
        self.holders[replica] = self.holders.get(replica, 0) + 1
        return self.holders[replica] == 1

    def release(self, replica: int, churn: float) -> bool:
        """Whether it was the last holder there."""
        self.holders[replica] -= 1
        if self.holders[replica]:
            return False
        del self.holders[replica]
        self.released[replica] = churn
        return True


class Prefixes:
    """A prompt is taken as two parts: the longest stem that it shares with another prompt, and the rest."""

    def __init__(self) -> None:
        self._first_user: OrderedDict[int, int | None] = OrderedDict()  # of a block; None once it has had two
        self._prefixes: dict[int, Prefix] = {}

    def note(self, group: int, prompt: Tokens) -> list[int]:
        """Returns a key for each block, which stands for the prompt up to that block's end."""
        data, size, key, keys = prompt.tobytes(), BLOCK * prompt.itemsize, 0, []
        for start in range(0, len(data), size):
            keys.append(key := hash((key, data[start : start + size])))
        keys.append(hash((key, group)))  # for the whole prompt, which may also be another's stem
        users = self._first_user
        for key in reversed(keys):
            users[key] = group if users.pop(key, group) == group else None
        while len(users) > REMEMBERED_BLOCKS:
            self._prefixes.pop(users.popitem(last=False)[0], None)
        return keys

    def split(self, keys: list[int], tokens: int) -> tuple[Prefix | None, Prefix]:
        """Call it once the prompts that arrived together have all been noted."""
        shared = 0
        while shared < (tokens - 1) // BLOCK and self._first_user.get(keys[shared], 0) is None:
            shared += 1
        stem = self._prefix(keys[shared - 1], shared * BLOCK) if shared else None
        return stem, self._prefix(keys[-1], tokens)

    def _prefix(self, key: int, tokens: int) -> Prefix:
        if key not in self._first_user:
            return Prefix(tokens)
        return self._prefixes.get(key) or self._prefixes.setdefault(key, Prefix(tokens))
