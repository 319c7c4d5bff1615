"""What vLLM's and SGLang's protocols spell the same way."""

from typing import Any

import msgspec

from rollyard.engines.base import Request
from rollyard.errors import Refused
from rollyard.types import Sampling


class WeightSpan(msgspec.Struct, gc=False):
    version: str
    start: int


class StreamError(msgspec.Struct, gc=False):
    message: str = ""
    code: int | None = None


def check_expansion(request: Request, ids: list[int] | None = None, count: int | None = None) -> None:
    """An engine expands each image's mark itself. Unless it gets our tokens, its logprobs are for another context."""
    ours = len(request.prompt) + len(request.response)
    if count not in (None, ours) or (ids is not None and ids != request.token_ids):
        raise Refused(
            f"made other tokens of the images and their context ({count or len(ids or ())}, and ours are {ours}): "
            "give it the same image processor settings as --model has"
        )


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
