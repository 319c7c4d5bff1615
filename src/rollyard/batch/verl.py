"""A batch in verl's layout: prompts padded on the left, and responses on the right."""

from typing import Any

import numpy as np

from rollyard.chat import Chat
from rollyard.chat.vision import model_inputs
from rollyard.errors import InputError, require
from rollyard.types import NO_TOKENS, Group, Sample, Tokens


def to_verl(
    groups: list[Group], seed: int, chat: Chat | None, prompt_length: int | None, response_length: int | None
) -> dict[str, Any]:
    torch = require("torch", "to_verl", "local")
    rows = [(sample, segment) for group in groups for sample in group.samples for segment in sample.segments]
    samples = [sample for sample, _ in rows]
    pad = chat.pad_token_id if chat else 0
    # A failed sample becomes one padding token, because the model may refuse its real ids.
    prompts = [np.array([pad], np.int32) if sample.error else segment.prompt_ids for sample, segment in rows]
    responses = [NO_TOKENS if sample.error else segment.response_ids for sample, segment in rows]
    left = _padded_length("prompt", prompt_length, samples, prompts)
    right = _padded_length("response", response_length, samples, responses)
    ids = np.full((len(rows), left + right), pad, np.int64)
    attention = np.zeros_like(ids)
    mask = np.zeros((len(rows), right), np.int64)
    logprobs, scores = np.zeros((2, len(rows), right), np.float32)
    routed = next((segment.routed_experts for _, segment in rows if segment.routed_experts is not None), None)
    experts = None if routed is None else np.zeros((*ids.shape, *routed.shape[1:]), np.int16)
    for index, ((sample, segment), prompt, response) in enumerate(zip(rows, prompts, responses, strict=True)):
        size = len(response)
        span = slice(left - len(prompt), left + size)
        ids[index, span], attention[index, span] = np.concatenate([prompt, response]), 1
        mask[index, :size], logprobs[index, :size] = segment.response_mask[:size], segment.logprobs[:size]
        scores[index, max(size - 1, 0)] = sample.reward or 0
        if experts is not None and segment.routed_experts is not None and not sample.error:
            experts[index, span] = segment.routed_experts.clip(min=0)
    arrays = {"prompts": ids[:, :left], "responses": ids[:, left:], "input_ids": ids, "attention_mask": attention}
    arrays |= {"position_ids": (attention.cumsum(1) - 1).clip(min=0), "response_mask": mask}
    arrays |= {"rollout_log_probs": logprobs, "rm_scores": scores}
    if experts is not None:
        arrays["routed_experts"] = experts
    data: dict[str, Any] = {name: torch.from_numpy(np.ascontiguousarray(values)) for name, values in arrays.items()}
    data["uid"] = np.array([_uid(seed, g, s) for g in groups for s in g.samples for _ in s.segments], object)
    images = [() if sample.error else segment.images for sample, segment in rows]
    if chat and any(images):
        by_row = zip(data["input_ids"], images, strict=True)
        inputs = [model_inputs(chat.vision.processor, row[None], [pngs]) if pngs else {} for row, pngs in by_row]
        data["multi_modal_inputs"] = np.array(inputs, object)
    return data


def _padded_length(name: str, limit: int | None, samples: list[Sample], sequences: list[Tokens]) -> int:
    for sample, ids in zip(samples, sequences, strict=True):
        if limit is not None and len(ids) > limit:
            raise InputError(f"row {sample.row} has a {name} of {len(ids)} tokens, and {name}_length is {limit}")
    return limit or max([1, *map(len, sequences)])


def _uid(seed: int, group: Group, sample: Sample) -> str:
    """verl computes a baseline over the samples that share a `uid`, so a failed sample gets one of its own."""
    uid = f"{seed}-{group.prompt.epoch}-{sample.row}"
    return f"{uid}-failed-{sample.sample}" if sample.error else uid
