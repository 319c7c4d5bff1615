"""A batch in verl's layout: prompts padded on the left, and responses on the right."""

from typing import Any

import numpy as np

from rollyard.chat import Chat
from rollyard.chat.vision import model_inputs
from rollyard.errors import InputError, require
from rollyard.types import NO_TOKENS, Group


def to_verl(
    groups: list[Group], seed: int, chat: Chat | None, prompt_length: int | None, response_length: int | None
) -> dict[str, Any]:
    torch = require("torch", "to_verl", "local")
    rows = [(group, sample, part) for group in groups for sample in group.samples for part in sample.segments]
    pad = chat.pad_token_id if chat else 0
    stand_in = np.array([pad], np.int32)  # for a failed sample, whose ids may be what the model refuses
    prompts = [stand_in if sample.error else part.prompt_ids for _, sample, part in rows]
    responses = [NO_TOKENS if sample.error else part.response_ids for _, sample, part in rows]
    widths = []
    for name, given, sequences in (("prompt", prompt_length, prompts), ("response", response_length, responses)):
        for (_, sample, _), ids in zip(rows, sequences, strict=True):
            if given is not None and len(ids) > given:
                raise InputError(f"row {sample.row} has a {name} of {len(ids)} tokens, and {name}_length is {given}")
        widths.append(given or max([1, *map(len, sequences)]))
    left, right = widths
    ids, attended = np.full((len(rows), left + right), pad, np.int64), np.zeros((len(rows), left + right), np.int64)
    mask, (logprobs, scores) = np.zeros((len(rows), right), np.int64), np.zeros((2, len(rows), right), np.float32)
    routed = next((part.routed_experts for *_, part in rows if part.routed_experts is not None), None)
    experts = None if routed is None else np.zeros((*ids.shape, *routed.shape[1:]), np.int16)
    for index, ((_, sample, part), prompt, response) in enumerate(zip(rows, prompts, responses, strict=True)):
        size, span = len(response), slice(left - len(prompt), left + len(response))
        ids[index, span], attended[index, span] = np.concatenate([prompt, response]), 1
        mask[index, :size], logprobs[index, :size] = part.response_mask[:size], part.logprobs[:size]
        scores[index, max(size - 1, 0)] = sample.reward or 0
        if experts is not None and part.routed_experts is not None and not sample.error:
            experts[index, span] = part.routed_experts.clip(min=0)
    arrays = {"prompts": ids[:, :left], "responses": ids[:, left:], "input_ids": ids, "attention_mask": attended}
    arrays |= {"position_ids": (attended.cumsum(1) - 1).clip(min=0), "response_mask": mask}
    arrays |= {"rollout_log_probs": logprobs, "rm_scores": scores} | (
        {} if experts is None else {"routed_experts": experts}
    )
    found: dict[str, Any] = {name: torch.from_numpy(np.ascontiguousarray(values)) for name, values in arrays.items()}
    # verl takes a group's baseline over its `uid`, so a sample that failed gets one of its own.
    names = [f"{seed}-{g.prompt.epoch}-{s.row}" + f"-failed-{s.sample}" * bool(s.error) for g, s, _ in rows]
    found["uid"] = np.array(names, object)
    images = [() if sample.error else part.images for _, sample, part in rows]
    if chat and any(images):
        each = zip(found["input_ids"], images, strict=True)
        found["multi_modal_inputs"] = np.array(
            [dict(model_inputs(chat.vision.processor, row[None], [own])) if own else {} for row, own in each], object
        )
    return found
