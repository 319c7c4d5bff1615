"""A trainer of two ranks. Starting them takes long, so each run tries several things."""

import functools

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import tiny
from rollyard import InputError, Sampling, SharedYard, Yard
from sharded import on_ranks
from updating import PROMPTS, held, holds, load, nudged, serves


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, **settings):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **settings)


def with_adapter(folder):
    torch.manual_seed(0)
    return peft.get_peft_model(load(folder), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def run_updates(folder, owner):
    owns = dist.get_rank() == int(owner)
    forms = [
        fsdp2,
        lambda model: fsdp2(model).state_dict(),
        lambda model: ((name, tensor.full_tensor()) for name, tensor in fsdp2(model).named_parameters()),
        fsdp1,
        functools.partial(fsdp1, use_orig_params=True),
        torch.nn.parallel.DistributedDataParallel,
    ]
    with SharedYard(model=folder, owner=int(owner)) as yard:
        for seed, form in enumerate(forms * 2):
            transport = "handles" if seed < len(forms) else "folder"
            update = yard.update_weights(form(nudged(load(folder), seed)), transport=transport)
            assert update.version == yard.version == seed + 1
            assert not owns or holds(yard._yard, nudged(load(folder), seed)), seed

        wrong = fsdp2(load(folder)).state_dict()
        for source in (wrong | {"extra": wrong["model.norm.weight"]}, iter([("extra", torch.ones(1)), *wrong.items()])):
            with pytest.raises(InputError, match="has no tensor extra"):
                yard.update_weights(source)
        assert serves(yard, nudged(load(folder), seed))

        if not load(folder).config.tie_word_embeddings:
            yard.update_weights(fsdp2(with_adapter(folder)))
            if owns:
                merged = with_adapter(folder).merge_and_unload()
                torch.testing.assert_close(dict(held(yard._yard)), dict(merged.state_dict()))
    with Yard(model=folder) as alone, pytest.raises(InputError, match="SharedYard"):
        alone.update_weights(wrong)


def test_shards_arrive_exactly(model):
    on_ranks(run_updates, 2, model, 0)


def test_shards_of_tied_embeddings_and_experts_arrive_exactly_at_another_owner(tmp_path):
    experts = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    on_ranks(run_updates, 2, tiny.save_model(tmp_path, "qwen3_moe", **tiny.GROUPED, **experts), 1)


def run_training(folder):
    model, rows = fsdp2(load(folder)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    settings = {"n": 2, "sampling": Sampling(max_tokens=6), "groups_per_batch": 2, "max_staleness": 1}
    with SharedYard(model=folder) as yard:
        stream = yard.stream(PROMPTS * 2 if dist.get_rank() == 0 else None, **settings)
        for step, batch in enumerate(stream):
            share = batch.share(dist.get_rank(), 2)
            rows += [group.prompt.row for group in share.groups]
            tensors = share.to_tensors()
            assert tensors["versions"][tensors["response_mask"].bool()].min() >= step - 1
            model(tensors["input_ids"], labels=tensors["input_ids"]).loss.backward()
            optimizer.step()
            yard.sleep()
            yard.update_weights(model)
            yard.wake()
            states = [None, None]
            dist.all_gather_object(states, stream.state_dict())
            assert states[0] == states[1]
        (whole := load(folder)).load_state_dict({name: t.full_tensor() for name, t in model.state_dict().items()})
        assert serves(yard, whole) and not serves(yard, load(folder))
    dist.all_gather_object(rows_by_rank := [None, None], rows)
    assert sorted(rows_by_rank[0] + rows_by_rank[1]) == list(range(8)) and len(rows) == 4


def test_each_rank_trains_on_its_share_of_a_stream(model):
    on_ranks(run_training, 2, model)
