"""Derives seeds that are the same for a retry, and differ for anything else, and numbers the samples."""

import hashlib
import itertools
import secrets

_MASK = 2**64 - 1
# The ids by which the scheduler knows samples. They start at random, because several processes may share a scheduler.
sample_ids = itertools.count(secrets.randbits(30) << 32)


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def mix(*parts: int) -> int:
    """Return 63 bits that depend on each part and on their order (SplitMix64's finaliser, chained)."""
    state = 0
    for part in parts:
        state = (state + part + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state >> 1
