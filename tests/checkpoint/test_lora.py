import copy
import json

import peft
import pytest
import torch

import tiny
from rollyard import InputError, Yard
from updating import held, holds, load, serves

LINEAR = {"target_modules": "all-linear"}
ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "dora": LINEAR | {"use_dora": True},
    "rslora": LINEAR | {"use_rslora": True},
    "patterns": LINEAR | {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"layers.1.self_attn.k_proj": 3}},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "saved modules": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def adapted(folder, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(load(folder), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += 0.1 * torch.randn_like(tensor) * tensor.requires_grad
    return model.eval()


def check_both_forms(folder, trained, saved):
    before, merged = copy.deepcopy(trained.state_dict()), copy.deepcopy(trained).merge_and_unload()
    trained.save_pretrained(saved)
    with Yard(model=folder) as yard:
        for source in (trained, saved):
            yard.update_weights(load(folder))
            yard.update_weights(source)
            torch.testing.assert_close(dict(held(yard)), dict(merged.state_dict()))
            assert serves(yard, trained) and not serves(yard, load(folder))
    assert all(tensor.equal(before[name]) for name, tensor in trained.state_dict().items())


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_arrives_as_peft_would_merge_it(model, tmp_path, name):
    check_both_forms(model, adapted(model, **ADAPTERS[name]), tmp_path)


def test_an_adapter_on_transposed_weights_arrives(tmp_path):
    folder = tiny.save_model(tmp_path / "base", "gpt2", n_embd=32, n_layer=2, n_head=4)
    check_both_forms(folder, adapted(folder, target_modules=["c_attn"], fan_in_fan_out=True), tmp_path / "saved")


def test_an_adapter_that_is_merged_or_disabled_is_not_added(model):
    trained = adapted(model, **LINEAR)
    with Yard(model=model) as yard:
        with trained.disable_adapter():
            yard.update_weights(trained)
        assert holds(yard, load(model))
        trained.merge_adapter()
        yard.update_weights(trained)
        assert serves(yard, trained)


def test_what_cannot_be_merged_is_refused(model, tmp_path):
    (trained := adapted(model, **LINEAR)).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    other = tiny.save_model(tmp_path / "other", **tiny.GROUPED | {"intermediate_size": 40})
    with Yard(model=model) as yard:
        for change, message in [
            ({"peft_type": "IA3"}, "only LoRA"),
            ({"lora_bias": True}, "uses lora_bias"),
            ({"lora_alpha": None}, "no usable lora_alpha"),
            ({"base_model_name_or_path": other}, "does not fit"),
        ]:
            path.write_text(json.dumps(config | change))
            with pytest.raises(InputError, match=message):
                yard.update_weights(tmp_path)
        with pytest.raises(InputError, match="pass the PEFT model"):
            yard.update_weights(peft.get_peft_model_state_dict(trained))
        assert holds(yard, load(model))
