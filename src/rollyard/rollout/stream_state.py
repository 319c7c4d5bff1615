"""A stream's state, in format 1: a dict of JSON's types, with the groups as one packed string."""

import base64
import binascii
import zlib
from typing import Any

import msgspec

from rollyard.errors import InputError
from rollyard.rollout.staleness import Position
from rollyard.store.records import Record
from rollyard.types import TurnResult

FORMAT = 1


class SavedGroup(msgspec.Struct):
    """An open group. Its prompt is read from the input again, and must have this digest. The names are stored."""

    place: Position
    due: int
    row: int
    digest: int
    kept: bool  # whether the filter has passed it
    records: list[Record]  # of the finished samples
    turns: dict[int, dict[int, TurnResult]]  # of the others


class StreamState(msgspec.Struct):
    settings: dict[str, int | bool]
    seed: int
    version: int
    delivered: int
    horizon: int
    cursor: Position
    groups: str


def dump(state: StreamState) -> dict[str, Any]:
    return {"format": FORMAT, **msgspec.json.decode(msgspec.json.encode(state))}


def pack(groups: list[SavedGroup]) -> str:
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(groups), 1)).decode()


def load(saved: Any) -> tuple[StreamState, list[SavedGroup]]:
    found = saved.get("format") if isinstance(saved, dict) else None
    if not isinstance(found, int):
        raise InputError("this is not the state of a stream: pass what its state_dict() returned")
    if found > FORMAT:
        raise InputError(f"this state has format {found}, from a newer rollyard: upgrade to load it")
    try:
        state = msgspec.convert(saved, StreamState)
        return state, msgspec.msgpack.decode(zlib.decompress(base64.b64decode(state.groups)), type=list[SavedGroup])
    except (msgspec.DecodeError, binascii.Error, zlib.error, ValueError) as error:
        raise InputError(f"the stream's state is damaged: {error}") from error
