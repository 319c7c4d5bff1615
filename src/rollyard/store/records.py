"""One row of the output, in the compact form that the journal holds. Field order is part of the journal's format."""

import base64
import dataclasses
import json
from typing import Any

import msgspec
import numpy as np

from rollyard.types import Event, Sample, Segment, ToolUse

ARRAYS = {"prompt_ids": "<i4", "response_ids": "<i4", "response_mask": "i1", "logprobs": "<f4", "versions": "<i4"}
_JSON = ("metadata", "reward_info", "messages", "tool_calls")


class Record(msgspec.Struct, array_like=True, gc=False):
    row: int
    sample: int
    segment: int
    prompt_ids: bytes
    response_ids: bytes
    response_mask: bytes
    logprobs: bytes
    versions: bytes
    text: str | None
    turns: int
    finish_reason: str
    reward: float | None
    error: str | None
    metadata: str  # JSON, as is the next: rows of one input need not agree on their columns or types
    reward_info: str | None
    routed_experts: tuple[int, int, bytes] | None  # layers, experts for each token, int16 values
    events: list[Event]
    # Format 1 ends here.
    messages: str | None = None  # JSON, as is the next
    tool_calls: str = "[]"
    images: list[bytes] = []

    def array(self, name: str) -> np.ndarray:
        return np.frombuffer(getattr(self, name), ARRAYS[name])

    def experts(self) -> np.ndarray | None:
        if self.routed_experts is None:
            return None
        layers, width, values = self.routed_experts
        return np.frombuffer(values, "<i2").reshape(-1, layers, width)


def _other(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


_encode = msgspec.json.Encoder(enc_hook=_other).encode


def to_json(value: Any) -> str:
    """Never fails: a sample is not lost for what a user put beside it."""
    try:
        return _encode(value).decode()
    except (TypeError, ValueError, OverflowError, RecursionError):
        return json.dumps({"unreadable": ascii(value)[:10_000]})


def _use_to_json(use: ToolUse) -> str:
    return to_json(dataclasses.replace(use, info=msgspec.Raw(to_json(use.info))))  # type: ignore[arg-type]


def flatten(sample: Sample) -> list[Record]:
    metadata, info = to_json(sample.metadata), to_json(sample.reward_info) if sample.reward_info else None
    error = sample.error and sample.error.encode(errors="backslashreplace").decode()
    records = []
    for index, part in enumerate(sample.segments):
        experts = part.routed_experts
        records.append(
            Record(
                sample.row,
                sample.sample,
                index,
                part.prompt_ids.tobytes(),
                part.response_ids.tobytes(),
                part.response_mask.tobytes(),
                part.logprobs.tobytes(),
                part.versions.tobytes(),
                part.text,
                part.turns,
                sample.finish_reason,
                sample.reward,
                error,
                metadata,
                info,
                None if experts is None else (experts.shape[1], experts.shape[2], experts.tobytes()),
                part.events,
                None if part.messages is None else to_json(part.messages),
                f"[{','.join(map(_use_to_json, part.tool_calls))}]",
                list(part.images),
            )
        )
    return records


def restore(records: list[Record], metadata: dict[str, Any]) -> Sample:
    """One sample from its rows. It gets its prompt's own metadata, unless its agent had changed that."""
    first = records[0]
    segments = [
        Segment(
            **{name: record.array(name).copy() for name in ARRAYS},
            text=record.text,
            turns=record.turns,
            routed_experts=record.experts(),
            events=record.events,
            messages=json.loads(record.messages or "null"),
            tool_calls=[ToolUse(**use) for use in json.loads(record.tool_calls)],
            images=record.images,
        )
        for record in records
    ]
    own = metadata if to_json(metadata) == first.metadata else json.loads(first.metadata)
    outcome = first.reward, json.loads(first.reward_info or "null"), first.error
    return Sample(first.row, first.sample, segments, first.finish_reason, own, *outcome)  # type: ignore[arg-type]


def to_row(record: Record) -> dict[str, Any]:
    """For a line of JSON."""
    row = msgspec.structs.asdict(record) | {name: record.array(name).tolist() for name in ARRAYS}
    experts = record.experts()
    return row | {
        **{name: msgspec.Raw(row[name] or "null") for name in _JSON},
        "routed_experts": None if experts is None else experts.tolist(),
        "events": [msgspec.structs.asdict(event) for event in record.events],
    }


def from_row(row: dict[str, Any]) -> Record:
    """From a row of either kind of output file."""
    cells = {name: row[name] for name in Record.__struct_fields__ if name in row}
    cells |= {name: np.array(row[name], kind).tobytes() for name, kind in ARRAYS.items()}
    cells |= {name: to_json(row[name]) for name in _JSON if isinstance(row.get(name), dict | list)}
    cells["images"] = [base64.b64decode(png) if isinstance(png, str) else png for png in row.get("images", ())]
    if row["routed_experts"]:
        experts = np.array(row["routed_experts"], "<i2")
        cells["routed_experts"] = (*experts.shape[1:], experts.tobytes())
    cells["events"] = [[event[name] for name in Event.__struct_fields__] for event in row["events"]]
    # A data frame that has saved the file again may have made floats of its whole numbers.
    return msgspec.convert(msgspec.structs.astuple(Record(**cells)), Record, strict=False)
