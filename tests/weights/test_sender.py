"""Updates of the embedded engine, from each source that one process can hold."""

import os
import weakref

import pytest
import torch
from safetensors.torch import save_file

import tiny
from rollyard import AsyncYard, InputError, RollyardError, Sampling, Yard
from rollyard.checkpoint.tensors import TensorSource
from updating import PROMPTS, gap_of, holds, load, nudged, serves, update_under_load

EXPERTS = tiny.GROUPED | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def yard(model):
    with Yard(model=model) as yard:
        yield yard


@pytest.mark.parametrize("transport", ["handles", "folder"])
@pytest.mark.parametrize("mode", ["keep", "recompute", "drain"])
async def test_each_token_is_from_the_weights_that_it_names(model, mode, transport):
    async with AsyncYard(model=model) as yard:
        await yard.update_weights(old := load(model), transport=transport)
        assert await update_under_load(yard, old, nudged(load(model)), mode, 300, transport=transport) < 1e-3


SOURCES = {
    "state_dict": lambda model: model.state_dict(),
    "named_parameters": lambda model: model.named_parameters(),
    "list": lambda model: list(model.state_dict().items()),
    "generator": lambda model: ((name, tensor.clone()) for name, tensor in model.state_dict().items()),
    "compiled": torch.compile,
    "wrapped": lambda model: {f"module.{name}": tensor for name, tensor in model.state_dict().items()},
}


@pytest.mark.parametrize("transport", ["handles", "folder"])
def test_every_form_of_named_tensors_arrives_exactly(yard, model, transport):
    trained = load(model)
    for seed, form in enumerate(SOURCES.values()):
        update = yard.update_weights(form(nudged(trained, seed)), transport=transport)
        assert (update.version, update.transport) == (seed + 1, transport) and holds(yard, trained)
    assert serves(yard, trained)


def test_a_saved_model_of_several_files_arrives(yard, model, tmp_path):
    (trained := nudged(load(model))).save_pretrained(tmp_path, max_shard_size="20KB")
    assert yard.update_weights(tmp_path, version=7).bytes_sent is None
    assert yard.version == 7 and holds(yard, trained) and serves(yard, trained)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", EXPERTS),
        ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 16}),
        ("mixtral", tiny.GROUPED | {"num_local_experts": 4}),
        ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    ],
)
def test_a_model_whose_checkpoint_has_another_form_arrives(tmp_path, kind, settings):
    trained = load(folder := tiny.save_model(tmp_path / kind, kind, **settings))
    with Yard(model=folder) as yard:
        for seed, transport in enumerate(["handles", "folder", "folder"]):
            yard.update_weights(nudged(trained, seed), transport=transport)
            assert holds(yard, trained) and serves(yard, trained)
        nudged(trained).save_pretrained(tmp_path / "saved")
        yard.update_weights(tmp_path / "saved")
        assert holds(yard, trained)


@pytest.mark.parametrize("left_out", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_tied_embeddings_need_only_one_of_their_names(tmp_path, left_out, caplog):
    folder = tiny.save_model(tmp_path, **tiny.GROUPED, tie_word_embeddings=True)
    tensors = (trained := nudged(load(folder))).state_dict()
    tensors.pop(left_out, None)
    with Yard(model=folder) as yard:
        yard.update_weights(tensors)
        assert holds(yard, trained) and serves(yard, trained) and not caplog.records
        with pytest.raises(InputError, match="ties them"):
            yard.update_weights(trained.state_dict() | {"lm_head.weight": torch.zeros(300, 32)})
        assert holds(yard, trained)


def test_float32_is_cast_for_an_engine_in_bfloat16(model):
    trained = load(model)
    with Yard(model=model, dtype="bfloat16") as yard:
        for seed, transport in enumerate(["handles", "folder", "folder"]):
            update = yard.update_weights(nudged(trained, seed), transport=transport)
            assert holds(yard, trained) and update.bytes_sent < 0.55 * 4 * trained.num_parameters()


LAST = "model.layers.1.mlp.down_proj.weight"
FAULTS = {
    r"has no tensor .*weigth; it has .*down_proj\.weight": lambda t: t | {LAST[:-2] + "th": t[LAST].clone()},
    r"has the shape \(48, 32\), and in .* it has \(32, 48\)": lambda t: t | {LAST: t[LAST].T.contiguous()},
    "lack 1 of the tensors": lambda t: {name: tensor for name, tensor in t.items() if name != LAST},
}


@pytest.mark.parametrize("form", ["dict", "generator", "folder"])
def test_wrong_names_and_shapes_are_refused_before_any_tensor_changes(yard, model, tmp_path, form):
    for message, corrupt in FAULTS.items():
        save_file(tensors := corrupt(nudged(load(model)).state_dict()), tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=message):
            yard.update_weights({"dict": tensors, "generator": iter(tensors.items()), "folder": tmp_path}[form])
        assert yard.version == 0 and holds(yard, load(model)) and serves(yard, load(model))


def test_what_is_no_weights_is_refused(yard, model, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"\x10" * 20)
    for source, message in [
        (7, "not a int"),
        ({}, "no tensors"),
        ({"a": [1.0]}, "a is a list"),
        ([torch.zeros(2)], "pairs of a name and a tensor"),
        (load(model).to("meta"), "meta device"),
        (tmp_path, r"model\.safetensors cannot be read"),
        (tmp_path / "absent", "not a folder"),
    ]:
        with pytest.raises(InputError, match=message):
            yard.update_weights(source)
    assert yard.version == 0 and serves(yard, load(model))


def test_a_source_that_fails_half_way_changes_nothing(yard, model):
    def tensors():
        yield from list(nudged(load(model)).state_dict().items())[:9]
        raise MemoryError

    with pytest.raises(MemoryError):
        yard.update_weights(tensors())
    assert holds(yard, load(model)) and serves(yard, load(model))


@pytest.mark.parametrize("transport", ["handles", "folder"])
def test_no_more_than_two_buckets_are_held(tmp_path, monkeypatch, transport):
    monkeypatch.setattr("rollyard.checkpoint.tensors.BUCKET_BYTES", bucket := 40_000)
    trained = nudged(load(folder := tiny.save_model(tmp_path, **tiny.GROUPED | {"num_hidden_layers": 20})))
    alive, peaks = weakref.WeakValueDictionary(), []

    def gather(wanted):
        for name, tensor in trained.state_dict().items():
            alive[name] = copy = tensor.clone()
            peaks.append(sum(each.nbytes for each in alive.values()))
            yield name, copy
            del copy

    shapes = {name: tuple(tensor.shape) for name, tensor in trained.state_dict().items()}
    with Yard(model=folder) as yard:
        update = yard.update_weights(TensorSource(shapes, gather), transport=transport)
        assert holds(yard, trained) and max(peaks) <= 2 * bucket < update.bytes_sent / 6


def test_only_the_current_weights_stay_in_the_folder_and_none_after_the_end(model, tmp_path):
    with Yard(model=model) as yard:
        for seed in range(3):
            yard.update_weights(trained := nudged(load(model), seed), folder=tmp_path)
        (kept,) = os.listdir(tmp_path)
        assert holds(yard, load(tmp_path / kept)) and holds(yard, trained)
    assert not os.listdir(tmp_path)


def test_after_a_deep_sleep_nothing_is_served_until_an_update(yard, model):
    yard.sleep()
    with pytest.raises(RollyardError, match="asleep"):
        yard.generate(PROMPTS)
    yard.wake()
    assert serves(yard, load(model))
    yard.sleep(discard=True)
    yard.wake()
    with pytest.raises(RollyardError, match="update_weights"):
        yard.generate(PROMPTS, sampling=Sampling(max_tokens=1))
    yard.update_weights(trained := nudged(load(model)))
    assert serves(yard, trained)


def test_the_engine_does_not_depend_on_the_default_dtype_which_any_thread_may_change(yard, model):
    reference = load(model)
    torch.set_default_dtype(torch.bfloat16)
    try:
        batch = yard.generate(PROMPTS, n=4, sampling=Sampling(max_tokens=8, ignore_eos=True))
    finally:
        torch.set_default_dtype(torch.float32)
    assert gap_of(batch, reference, 0) < 1e-3
