"""What vLLM's and SGLang's protocols spell the same way."""

from typing import Any

import msgspec

from rollyard.types import Sampling


class WeightSpan(msgspec.Struct, gc=False):
    version: str
    start: int


class StreamError(msgspec.Struct, gc=False):
    message: str = ""
    code: int | None = None


def sampling_fields(sampling: Sampling) -> dict[str, Any]:
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "ignore_eos": sampling.ignore_eos,
        "skip_special_tokens": False,  # a stop string may spell one
    }
