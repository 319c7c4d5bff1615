"""A batch as tensors. Every per-token tensor is aligned with `input_ids`: a token's logprob stands at that token."""

import dataclasses
from typing import Any

import numpy as np

from rollyard.chat import Chat
from rollyard.chat.vision import model_inputs
from rollyard.errors import require
from rollyard.types import Group, Sample


def to_tensors(groups: list[Group], chat: Chat | None, packed: bool, pad_token_id: int | None) -> dict[str, Any]:
    torch = require("torch", "to_tensors", "local")
    owners = [(group_id, sample) for group_id, group in enumerate(groups) for sample in group.samples]
    if chat and any(part.images for _, sample in owners if not sample.error for part in sample.segments):
        owners = [(group_id, _without_strays(sample, chat)) for group_id, sample in owners]
    rows = [(g, index, sample, part) for index, (g, sample) in enumerate(owners) for part in sample.segments]
    # A failed sample keeps its row, as one padding token that no loss counts: its ids may be what the model refuses.
    lengths = np.array([1 if s.error else len(p.prompt_ids) + len(p.response_ids) for _, _, s, p in rows], np.int64)
    width = int(lengths.max(initial=0))
    starts = np.cumsum(lengths) - lengths if packed else np.arange(len(rows)) * width
    shape = (1, int(lengths.sum())) if packed else (len(rows), width)
    pad = pad_token_id if pad_token_id is not None else chat.pad_token_id if chat else 0
    fills = {"input_ids": pad, "attention_mask": 0, "position_ids": 0, "response_mask": 0, "versions": -1}
    flat: dict[str, Any] = {name: np.full(shape[0] * shape[1], fill, np.int64) for name, fill in fills.items()}
    flat["logprobs"] = np.zeros(shape[0] * shape[1], np.float32)
    routed = next((part.routed_experts for *_, part in rows if part.routed_experts is not None), None)
    if routed is not None:
        flat["routed_experts"] = np.full((shape[0] * shape[1], *routed.shape[1:]), -1, np.int16)
    for (_, _, sample, part), start, end in zip(rows, starts.tolist(), (starts + lengths).tolist(), strict=True):
        flat["attention_mask"][start:end], flat["position_ids"][start:end] = 1, np.arange(end - start)
        if sample.error:
            continue
        middle = start + len(part.prompt_ids)
        flat["input_ids"][start:middle], flat["input_ids"][middle:end] = part.prompt_ids, part.response_ids
        for name in ("response_mask", "logprobs", "versions"):
            flat[name][middle:end] = getattr(part, name)
        if part.routed_experts is not None:
            flat["routed_experts"][start:end] = part.routed_experts
    arrays = {name: values.reshape(*shape, *values.shape[1:]) for name, values in flat.items()} | {
        "rewards": np.array([sample.reward or 0 for _, _, sample, _ in rows], np.float32),
        "reward_mask": np.array([sample.reward is not None for _, _, sample, _ in rows], bool),
        "group_ids": np.array([row[0] for row in rows], np.int64),
        "sample_ids": np.array([row[1] for row in rows], np.int64),
    }
    if packed:
        del arrays["attention_mask"]  # without it, transformers tells the sequences apart by their positions
        arrays["cu_seqlens"] = np.append(starts, shape[1]).astype(np.int32)
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    images = [() if sample.error else part.images for _, _, sample, part in rows]
    if chat and any(images):
        tensors |= model_inputs(chat.vision.processor, tensors["input_ids"], images)
        tensors["image_counts"] = torch.tensor(list(map(len, images)))
    return tensors


def _without_strays(sample: Sample, chat: Chat) -> Sample:
    """Beside rows with images, a row of text in which the model sampled an image's token has to count as failed."""
    texts = (ids for part in sample.segments if not part.images for ids in (part.prompt_ids, part.response_ids))
    return dataclasses.replace(sample, error="stray", reward=None) if chat.vision.has_stray(*texts) else sample
