import pytest
import torch
from safetensors.torch import save_file

from rollyard import Yard
from rollyard.checkpoint import delta
from rollyard.checkpoint.folder import read_files
from rollyard.errors import Refused
from updating import held, holds, load, serves


def stepped(tensors, share=0.02):
    return {name: tensor + (torch.rand(tensor.shape) < share) * 0.25 for name, tensor in tensors.items()}


def same(actual, expected):
    return all(
        actual[name].view(torch.uint8).equal(expected[name].to(actual[name]).view(torch.uint8)) for name in expected
    )


@pytest.fixture(params=["bfloat16", "float32"])
def case(request, tmp_path, monkeypatch):
    """Give the tensors that an engine holds, those that it should hold, and the delta file between them."""
    monkeypatch.setattr(delta, "BLOCK_VALUES", 1000)
    torch.manual_seed(0)
    base = {"a": torch.randn(70, 90), "b": torch.tensor([0.0, float("nan"), 1.0]), "c": torch.ones(5)}
    new = stepped(base) | {"b": torch.tensor([-0.0, 2.0, float("inf")]), "c": base["c"]}
    for name, tensors in (("base", base), ("new", new)):
        save_file(tensors, tmp_path / name)
    assert delta.write(read_files([tmp_path / "base"]), read_files([tmp_path / "new"]), request.param, tmp_path / "d")
    return {name: tensor.to(getattr(torch, request.param)) for name, tensor in base.items()}, new, tmp_path / "d"


def test_changes_give_the_same_bits_also_when_applied_twice(case):
    tensors, new, file = case
    for _ in range(2):
        delta.apply(file, tensors)
        assert same(tensors, new)
    assert file.stat().st_size < tensors["a"].nbytes / 8


def test_changes_to_another_base_are_refused_whole(case):
    tensors, _, file = case
    tensors["c"][4] = 3
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    with pytest.raises(Refused, match="does not hold the c"):
        delta.apply(file, tensors)
    assert same(tensors, before)


def test_a_file_that_is_cut_anywhere_is_refused_whole(case):
    tensors, _, file = case
    before, whole = {name: tensor.clone() for name, tensor in tensors.items()}, file.read_bytes()
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        with pytest.raises(Refused):
            delta.apply(file, tensors)
    assert same(tensors, before)


def test_an_engine_gets_only_changes_unless_it_has_drifted_from_the_base(model):
    trained = load(model)
    with Yard(model=model) as yard:
        for drifted in (False, False, True, False):
            trained.load_state_dict(stepped(trained.state_dict()))
            with torch.inference_mode():
                held(yard)["model.norm.weight"].add_(drifted)
            update = yard.update_weights(trained, transport="folder")
            assert holds(yard, trained) and (update.bytes_sent < trained.num_parameters()) != drifted
        assert serves(yard, trained)
