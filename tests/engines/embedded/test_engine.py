import numpy as np
import pytest
import torch

import tiny
from rollyard import Sampling, SetupError, Yard
from rollyard.engines.embedded.cohorts import CohortRunner
from rollyard.engines.embedded.model import choose_runners, load_model
from rollyard.engines.embedded.packed import PackedRunner

PREFIX = list(range(10, 70))
PROMPTS = [[*PREFIX, 5, 6, 7], [*PREFIX, 8], [9], PREFIX, list(range(200, 230))]
LONG = Sampling(max_tokens=24, ignore_eos=True, seed=3)
EXPERTS = tiny.GROUPED | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
MODELS = {
    "llama": (tiny.GROUPED, PackedRunner),
    "qwen3_moe": (EXPERTS, PackedRunner),
    "mistral": (tiny.GROUPED | {"sliding_window": 16}, PackedRunner),
    "gemma3_text": (
        tiny.GROUPED | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
        PackedRunner,
    ),
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 4}, PackedRunner),
    "deepseek_v3": (tiny.SHAPE | LATENT | {"num_key_value_heads": 4}, PackedRunner),
    "gemma2": (tiny.GROUPED | {"sliding_window": 16, "attn_logit_softcapping": 1.0}, CohortRunner),
    "bloom": ({"hidden_size": 32, "n_layer": 2, "n_head": 4}, CohortRunner),
    "lfm2": (tiny.SHAPE | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}, CohortRunner),
    "mamba": ({"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}, CohortRunner),
}


def segments(batch):
    assert [sample.error for sample in batch] == [None] * len(batch)
    return [sample.segments[0] for sample in batch]


def tokens(batch):
    return [segment.response_ids.tolist() for segment in segments(batch)]


@pytest.mark.parametrize("kind", MODELS)
def test_logprobs_match_a_forward_pass_for_each_kind_of_model(kind, tmp_path):
    shape, runner = MODELS[kind]
    model = tiny.save_model(tmp_path, kind, **shape)
    with torch.inference_mode():
        assert list(map(type, choose_runners(load_model(model, None, "cpu", False), None, None))) == [runner]
    with Yard(model=model) as yard:
        batch = yard.generate(
            PROMPTS, n=3, sampling=LONG.replace(temperature=0.7, ignore_eos=False, stop_token_ids=range(20))
        )
    assert tiny.worst_gap(model, segments(batch), 0.7) < 1e-3


def test_a_shared_prefix_is_computed_once(model):
    with Yard(model=model) as yard:
        batch = yard.generate(PROMPTS[:2], n=8, sampling=LONG)
    events = [segment.events[0] for segment in segments(batch)]
    computed = sum(event.prompt_tokens - event.cached_tokens for event in events)
    assert computed <= len(PREFIX) + 4 + len(events)  # and each sample's last token, for its logits


@pytest.mark.parametrize("options", [{"kv_tokens": 120}, {"max_sequences": 2}])
def test_samples_do_not_depend_on_batching_or_preemption(model, options):
    with Yard(model=model) as large, Yard(model=model, engine_options=options) as small:
        batch = small.generate(PROMPTS, n=11, sampling=LONG)
        assert tokens(batch) == tokens(large.generate(PROMPTS, n=11, sampling=LONG))
    assert len({tuple(each) for each in tokens(batch)}) == len(batch)
    assert tiny.worst_gap(model, segments(batch)) < 1e-3


def test_prompts_longer_than_a_step_are_prefilled_in_chunks(model):
    prompts = np.random.default_rng(0).integers(3, 300, (4, 900))
    with Yard(model=model) as yard:
        assert tiny.worst_gap(model, segments(yard.generate(prompts, n=2, sampling=LONG))) < 1e-3


def test_the_models_own_sampling_defaults_do_not_apply(tmp_path):
    model = tiny.save_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 1.5}')
    with Yard(model=model) as yard:
        batch = yard.generate([[9]], n=4, sampling=LONG)
    assert len({tuple(each) for each in tokens(batch)}) == 4 and tiny.worst_gap(model, segments(batch)) < 1e-3


def test_a_stop_string_ends_the_turn_at_its_last_token(model, tokenizer):
    with Yard(model=model) as yard:
        (unstopped,) = tokens(yard.generate(["hello"], sampling=LONG.replace(max_tokens=200)))
        at = next(
            i
            for i in range(5, 200)
            if (stop := tokenizer.decode(unstopped[i - 1 : i + 1])).isalnum() and len(stop) == 2
        )
        batch = yard.generate(["hello"], sampling=LONG.replace(max_tokens=200, stop=stop))
    assert tokens(batch) == [unstopped[: at + 1]] and batch.samples[0].finish_reason == "stop"


def test_routed_experts_are_the_routers_choices_even_for_cached_tokens(tmp_path):
    model = tiny.save_model(tmp_path, "qwen3_moe", **EXPERTS)
    with Yard(model=model) as yard:
        batch = yard.generate(PROMPTS[:2], n=2, sampling=LONG.replace(routed_experts=True))
    reference = load_model(model, None, "cpu", False)
    for segment, stored in zip(segments(batch), batch.to_arrow()["routed_experts"].to_pylist(), strict=True):
        ids = torch.tensor([[*segment.prompt_ids, *segment.response_ids[:-1]]], dtype=torch.long)
        routers = reference(ids, output_router_logits=True).router_logits
        assert stored[:-1] == torch.stack([logits.topk(2).indices for logits in routers], 1).tolist()
        assert stored[-1] == [[-1, -1]] * 2


def test_a_dense_model_says_that_it_has_no_experts(model):
    with Yard(model=model) as yard:
        (failed,) = yard.generate([[9]], sampling=LONG.replace(routed_experts=True))
    assert "has no experts" in failed.error


def test_half_precision_stays_close(model):
    with Yard(model=model, dtype="bf16") as yard:
        assert 1e-4 < tiny.worst_gap(model, segments(yard.generate(PROMPTS, sampling=LONG))) < 0.5


def test_a_failed_step_costs_no_sample(model, monkeypatch):
    with Yard(model=model) as yard:
        expected = tokens(yard.generate(PROMPTS, n=2, sampling=LONG))
        forward, steps = PackedRunner._forward, iter(range(10**6))

        def flaky(*arguments):
            if next(steps) == 5:
                raise MemoryError
            return forward(*arguments)

        monkeypatch.setattr(PackedRunner, "_forward", flaky)
        batch = yard.generate(PROMPTS, n=2, sampling=LONG)
    assert tokens(batch) == expected and len(segments(batch)[0].events) == 2


def test_a_missing_model_or_dtype_is_named(tmp_path, model):
    with pytest.raises(SetupError, match=str(tmp_path)):
        Yard(model=tmp_path)
    with pytest.raises(SetupError, match="'int3' is not a dtype"):
        Yard(model=model, dtype="int3")
