"""Real Megatron-Core shards on gloo ranks: `make test-peer PEER=megatron`.

Megatron has no forward pass on a CPU. The shards are filled through its own description of them for checkpoints,
which says for each which part of the whole tensor it is.
"""

import json

import pytest
import torch
import torch.distributed as dist

import tiny
from rollyard import SharedYard
from sharded import on_ranks
from updating import holds, load, nudged

SHAPE = tiny.GROUPED | {"num_hidden_layers": 4}
EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": SHAPE,
    "qwen2": SHAPE | {"tie_word_embeddings": True},
    "qwen3": SHAPE,
    "qwen2_moe": SHAPE | EXPERTS | {"shared_expert_intermediate_size": 24},
    "qwen3_moe": SHAPE | EXPERTS,
}
PADDED = 384


def build(theirs, tensor, pipeline, expert):
    from megatron.core import parallel_state as state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    kind, experts = theirs.model_type, getattr(theirs, "num_experts", None)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=32,
        ffn_hidden_size=48,
        num_attention_heads=4,
        num_query_groups=2,
        kv_channels=8,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias="qwen2" in kind,
        qk_layernorm="qwen3" in kind,
        num_moe_experts=experts,
        moe_ffn_hidden_size=experts and 16,
        moe_token_dispatcher_type="allgather",
        moe_shared_expert_intermediate_size=24 if kind == "qwen2_moe" else None,
        moe_shared_expert_gate=kind == "qwen2_moe",
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        expert_model_parallel_size=expert,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
    )
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    ends = {"pre_process": state.is_pipeline_first_stage(), "post_process": state.is_pipeline_last_stage()}
    tied = {"share_embeddings_and_output_weights": theirs.tie_word_embeddings}
    return GPTModel(config, spec, PADDED, 64, position_embedding_type="rope", **ends, **tied)


def whole_tensors(model):
    """As a Megatron checkpoint has them: layers and experts stacked, and each group of heads side by side."""
    layers, pad = model.model.layers, lambda weight: torch.cat([weight, torch.full((PADDED - 300, 32), torch.nan)])

    def qkv(layer, part):
        attention = layer.self_attn
        found = [getattr(linear, part) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)]
        return torch.cat([each.chunk(2)[group] for group in range(2) for each in found])

    def gated(mlp):
        return torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])

    each = {
        "self_attention.linear_qkv.layer_norm_weight": lambda layer: layer.input_layernorm.weight,
        "self_attention.linear_qkv.weight": lambda layer: qkv(layer, "weight"),
        "self_attention.linear_qkv.bias": lambda layer: qkv(layer, "bias"),
        "self_attention.linear_proj.weight": lambda layer: layer.self_attn.o_proj.weight,
        "self_attention.q_layernorm.weight": lambda layer: layer.self_attn.q_norm.weight,
        "self_attention.k_layernorm.weight": lambda layer: layer.self_attn.k_norm.weight,
        "mlp.linear_fc1.layer_norm_weight": lambda layer: layer.post_attention_layernorm.weight,
        "mlp.linear_fc1.weight": lambda layer: gated(layer.mlp),
        "mlp.linear_fc2.weight": lambda layer: layer.mlp.down_proj.weight,
        "mlp.router.weight": lambda layer: layer.mlp.gate.weight,
        "mlp.experts.experts.linear_fc1.weight": lambda layer: layer.mlp.experts.gate_up_proj,
        "mlp.experts.experts.linear_fc2.weight": lambda layer: layer.mlp.experts.down_proj,
        "mlp.shared_experts.gate_weight": lambda layer: layer.mlp.shared_expert_gate.weight,
        "mlp.shared_experts.linear_fc1.weight": lambda layer: gated(layer.mlp.shared_expert),
        "mlp.shared_experts.linear_fc2.weight": lambda layer: layer.mlp.shared_expert.down_proj.weight,
    }
    single = {
        "embedding.word_embeddings.weight": pad(model.model.embed_tokens.weight),
        "output_layer.weight": pad(model.lm_head.weight),
        "decoder.final_layernorm.weight": model.model.norm.weight,
    }
    return lambda key: (
        single[key]
        if key in single
        else torch.stack([each[key.removeprefix("decoder.layers.")](layer) for layer in layers])
    )


def fill(ours, theirs):
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    apply_factories(shards := ours.sharded_state_dict())
    whole = whole_tensors(theirs)
    for shard in nested_values(shards):
        if isinstance(shard, ShardedTensor):
            shard.data.copy_(whole(shard.key)[shard.global_slice()])


def updates(folders, tensor, pipeline, expert):
    from megatron.core import parallel_state

    torch.Tensor.cuda = lambda tensor: tensor  # Megatron moves tied embeddings there to share them between stages
    sizes = int(tensor), int(pipeline), int(expert)
    parallel_state.initialize_model_parallel(sizes[0], sizes[1], expert_model_parallel_size=sizes[2])
    for folder in json.loads(folders):
        theirs = nudged(load(folder))
        ours = build(theirs.config, *sizes)
        with torch.no_grad():
            fill(ours, theirs)
        for owner, transport in ((0, "handles"), (dist.get_world_size() - 1, "folder")):
            with SharedYard(model=folder, owner=owner) as yard:
                yard.update_weights([ours], transport=transport)
                assert dist.get_rank() != owner or holds(yard._owned, theirs), folder


@pytest.mark.parametrize(("tensor", "pipeline", "expert"), [(2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 1), (2, 1, 2)])
def test_the_engine_ends_with_the_exact_weights(tmp_path, tensor, pipeline, expert):
    kinds = [kind for kind in MODELS if expert == 1 or "moe" in kind]
    folders = [tiny.save_model(tmp_path / kind, kind, **MODELS[kind]) for kind in kinds]
    on_ranks(updates, tensor * pipeline * expert, json.dumps(folders), tensor, pipeline, expert)
