"""A batch as tensors. Per-token tensors are aligned with `input_ids`: a token's logprob is at that token's index."""

import dataclasses
from typing import Any

import numpy as np

from rollyard.chat import Chat
from rollyard.chat.vision import model_inputs
from rollyard.errors import require
from rollyard.types import Group, Sample


def to_tensors(groups: list[Group], chat: Chat | None, packed: bool, pad_token_id: int | None) -> dict[str, Any]:
    torch = require("torch", "to_tensors", "local")
    samples = [sample for group in groups for sample in group.samples]
    if chat and any(segment.images for sample in samples if not sample.error for segment in sample.segments):
        samples = [_fail_on_image_token(sample, chat) for sample in samples]
    rows = [(sample, segment) for sample in samples for segment in sample.segments]
    # A failed sample keeps its row, as one padding token outside the loss, because the model may refuse its real ids.
    lengths = np.array([1 if s.error else len(seg.prompt_ids) + len(seg.response_ids) for s, seg in rows], np.int64)
    width = int(lengths.max(initial=0))
    starts = np.cumsum(lengths) - lengths if packed else np.arange(len(rows)) * width
    shape = (1, int(lengths.sum())) if packed else (len(rows), width)
    pad = pad_token_id if pad_token_id is not None else chat.pad_token_id if chat else 0
    fills = {"input_ids": pad, "attention_mask": 0, "position_ids": 0, "response_mask": 0, "versions": -1}
    flat: dict[str, Any] = {name: np.full(shape[0] * shape[1], fill, np.int64) for name, fill in fills.items()}
    flat["logprobs"] = np.zeros(shape[0] * shape[1], np.float32)
    routed = next((segment.routed_experts for _, segment in rows if segment.routed_experts is not None), None)
    if routed is not None:
        flat["routed_experts"] = np.full((shape[0] * shape[1], *routed.shape[1:]), -1, np.int16)
    for (sample, segment), start, end in zip(rows, starts.tolist(), (starts + lengths).tolist(), strict=True):
        flat["attention_mask"][start:end] = 1
        flat["position_ids"][start:end] = np.arange(end - start)
        if sample.error:
            continue
        flat["input_ids"][start:end] = np.concatenate([segment.prompt_ids, segment.response_ids])
        for name in ("response_mask", "logprobs", "versions"):
            flat[name][start + len(segment.prompt_ids) : end] = getattr(segment, name)
        if segment.routed_experts is not None:
            flat["routed_experts"][start:end] = segment.routed_experts
    sample_ids = np.repeat(np.arange(len(samples)), [len(sample.segments) for sample in samples])
    arrays = {name: values.reshape(*shape, *values.shape[1:]) for name, values in flat.items()} | {
        "rewards": np.array([sample.reward or 0 for sample, _ in rows], np.float32),
        "reward_mask": np.array([sample.reward is not None for sample, _ in rows], bool),
        "group_ids": np.repeat(np.arange(len(groups)), [len(group.samples) for group in groups])[sample_ids],
        "sample_ids": sample_ids,
    }
    if packed:
        del arrays["attention_mask"]  # without it, transformers tells the sequences apart by their positions
        arrays["cu_seqlens"] = np.append(starts, shape[1]).astype(np.int32)
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    images = [() if sample.error else segment.images for sample, segment in rows]
    if chat and any(images):
        tensors |= model_inputs(chat.vision.processor, tensors["input_ids"], images)
        tensors["image_counts"] = torch.tensor(list(map(len, images)))
    return tensors


def _fail_on_image_token(sample: Sample, chat: Chat) -> Sample:
    """Mark a sample as failed if a text-only segment has an image token, which breaks a forward pass with images."""
    texts = (ids for seg in sample.segments if not seg.images for ids in (seg.prompt_ids, seg.response_ids))
    return dataclasses.replace(sample, error="image token", reward=None) if chat.vision.has_stray(*texts) else sample
