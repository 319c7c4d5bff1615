"""Loads a model, and chooses the fastest runner that agrees with its plain forward pass."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from rollyard.checkpoint.schema import model_class
from rollyard.engines.base import Request
from rollyard.engines.embedded import attention
from rollyard.engines.embedded.cohorts import CohortRunner
from rollyard.engines.embedded.packed import PackedRunner
from rollyard.engines.embedded.sequence import ModelRunner, Sequence
from rollyard.engines.embedded.vision import VisionEncoder
from rollyard.errors import SetupError, describe, log
from rollyard.types import Sampling

_DTYPES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
MAX_KV_TOKENS = 1 << 20  # the trie costs about 300 bytes of host memory for each


def load_model(name: str, dtype: str | None, device: str | None, trust_remote_code: bool) -> Any:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = _DTYPES.get(dtype or "", dtype) or ("float32" if device == "cpu" else "auto")
    if dtype not in ("auto", *_DTYPES.values()):
        raise SetupError(f"{dtype!r} is not a dtype: use float32, bfloat16, float16 or auto")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        model, report = model_class(config).from_pretrained(
            name, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
        model = model.to(device).eval().requires_grad_(False)
    except Exception as error:
        message = f"{name} cannot be loaded as a causal language model on {device}: {describe(error)}"
        raise SetupError(message) from error
    if missing := sorted(report["missing_keys"]):
        raise SetupError(f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be left random")
    if model.device.type == "cpu" and model.dtype == torch.float32:
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = _SmallBatchLinear
    return model


class _SmallBatchLinear(torch.nn.Linear):
    """Makes the weights the left operand for a decode's few rows, for which MKL is about 1.6 times as fast."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, input.shape[-1])
        if not 4 <= len(rows) <= 48:
            return super().forward(input)
        product = torch.mm(self.weight, rows.T).T.contiguous().view(*input.shape[:-1], -1)
        return product if self.bias is None else product.add_(self.bias)


def choose_runners(
    model: Any, kv_tokens: int | None, max_sequences: int | None, vision: VisionEncoder | None = None
) -> list[ModelRunner]:
    """Return the runner for text, and after it another for sequences with images, if they need one."""
    on_cpu = model.device.type == "cpu"
    # A CPU is compute-bound at a few dozen rows, so more would only make each step longer.
    step_tokens = 1024 if on_cpu else 8192
    max_sequences = max_sequences or (128 if on_cpu else 512)
    vocab_size = model.get_input_embeddings().num_embeddings
    texts = np.random.default_rng(0).integers(0, vocab_size, (2, 8), dtype=np.int32)
    texts[1, :5] = texts[0, :5]
    expected = model(input_ids=torch.tensor(texts.tolist(), device=model.device)).logits.float().log_softmax(-1)
    text_config = model.config.get_text_config()
    own_attention = text_config._attn_implementation
    cohort_size = min(max_sequences, 64)  # nothing else bounds a cohort's cache
    cohorts = CohortRunner(model, cohort_size, use_cache=True, vision=vision)

    def set_attention(name: str) -> None:
        model.set_attn_implementation({"text_config": name} if vision else name)

    try:
        if not model._supports_attention_backend:
            raise NotImplementedError("its attention cannot be replaced")
        set_attention(attention.BACKEND_NAME)
        trial = PackedRunner(model, 64, step_tokens, max_sequences)
        _check_runner(trial, texts, expected, model.dtype)
        kv_tokens = kv_tokens or min(_kv_bytes(model.device) // trial.pool.bytes_per_token, MAX_KV_TOKENS)
        packed = PackedRunner(model, kv_tokens, step_tokens, max_sequences, vision)
        return [packed] if not vision or vision.only_embeds else [packed, cohorts]
    except Exception as error:
        log.info("this model runs one group at a time, which is slower: %s", describe(error))
        if text_config._attn_implementation != own_attention:
            set_attention(own_attention)
    try:
        _check_runner(CohortRunner(model, cohort_size, use_cache=True), texts, expected, model.dtype)
    except Exception as error:
        log.warning("this model's cache cannot be used, so each token costs a whole pass: %s", describe(error))
        return [CohortRunner(model, cohort_size, use_cache=False, vision=vision)]
    return [cohorts]


def _check_runner(runner: ModelRunner, texts: np.ndarray, expected: torch.Tensor, dtype: torch.dtype) -> None:
    """Raise unless a prefill and two decodes give the expected logprobs, with shared and unshared prefixes."""
    sequences = {
        Sequence.from_request(Request("", texts[text, :size], Sampling(), max_tokens=3, sample_seed=0)): text
        for text, size in [(0, 5), (1, 5), (1, 3)]
    }
    runner.waiting += sequences
    for _ in range(3):
        for sequence, logits in zip(*runner.step(), strict=True):
            text, size = sequences[sequence], len(sequence.tokens)
            gap = float((logits.float().log_softmax(-1) - expected[text, size - 1]).nan_to_num(torch.inf).abs().mean())
            if gap > (1e-3 if dtype == torch.float32 else 0.25):
                raise ArithmeticError(f"logprobs were {gap:.2g} off those of a plain forward pass")
            sequence.append(int(texts[text, size]))


def _kv_bytes(device: torch.device) -> int:
    """Size the KV cache: half of a GPU's free memory, or a share of the host's that other programs can spare."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        memory = min(memory, int(text))
    return min(memory // 8, 8 << 30)
