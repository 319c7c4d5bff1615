"""Gathers the shards of a Megatron-Core GPT model, and names them as Llama, Qwen and Qwen-MoE checkpoints do.

Each rank reports which shard of which tensor it holds, and the owner then receives one tensor's shards at a time. That
serves tensor, pipeline and expert parallelism alike. The existing bridges need CUDA or an older transformers.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rollyard.checkpoint.tensors import NamedTensor, TensorSource
from rollyard.errors import InputError

# Megatron's name, the checkpoint's, and the axis along which it is split. `{}` stands for each of several tensors.
_RULES: list[tuple[str, str, int | None]] = [
    (r"embedding\.word_embeddings\.weight", "model.embed_tokens.weight", 0),
    (r"output_layer\.weight", "lm_head.weight", 0),
    (r"decoder\.final_layernorm\.weight", "model.norm.weight", None),
    *(
        (rf"decoder\.layers\.(\d+)\.{own}", rf"model.layers.\1.{stored}", axis)
        for own, stored, axis in [
            (r"(?:input_layernorm\.|self_attention\.linear_qkv\.layer_norm_)weight", "input_layernorm.weight", None),
            (r"(?:pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_)weight", "post_attention_layernorm.weight", None),
            (r"self_attention\.linear_qkv\.(weight|bias)", r"self_attn.{}_proj.\2", 0),
            (r"self_attention\.linear_proj\.weight", "self_attn.o_proj.weight", 1),
            (r"self_attention\.linear_proj\.bias", "self_attn.o_proj.bias", None),
            (r"self_attention\.([qk])_layernorm\.weight", r"self_attn.\2_norm.weight", None),
            (r"mlp\.router\.weight", "mlp.gate.weight", None),
            (r"mlp\.shared_experts\.gate_weight", "mlp.shared_expert_gate.weight", None),
            (r"mlp\.shared_experts\.linear_fc1\.weight", "mlp.shared_expert.{}_proj.weight", 0),
            (r"mlp\.shared_experts\.linear_fc2\.weight", "mlp.shared_expert.down_proj.weight", 1),
            (r"mlp\.((?:experts\.\d+\.)?)linear_fc1\.(weight|bias)", r"mlp.\2{}_proj.\3", 0),
            (r"mlp\.((?:experts\.\d+\.)?)linear_fc2\.weight", r"mlp.\2down_proj.weight", 1),
            (r"mlp\.((?:experts\.\d+\.)?)linear_fc2\.bias", r"mlp.\2down_proj.bias", None),
        ]
    ),
]


class _Shard(NamedTuple):
    """One rank's part of a tensor, which is number `position` of `total`."""

    rank: int
    position: int
    total: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def chunks_of(source: Any) -> list[Any]:
    """Return the model, or its virtual pipeline chunks, without wrappers. The list is empty for other sources."""
    chunks = []
    for chunk in source if isinstance(source, list | tuple) else [source]:
        while isinstance(chunk, torch.nn.Module) and "module" in chunk._modules:
            chunk = chunk.module
        if not any(kind.__module__.startswith("megatron.core.") for kind in type(chunk).__mro__):
            return []
        chunks.append(chunk)
    return chunks


def source_of(chunks: list[Any], owner: int) -> TensorSource:
    config, rank = chunks[0].config, dist.get_rank()
    own = dict(_local_parameters(chunks))
    all_shards: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(all_shards, {name: _describe(name, tensor) for name, tensor in own.items()})
    gated_attention = getattr(config, "attention_output_gate", False)
    if not config.gated_linear_unit or config.layernorm_zero_centered_gamma or gated_attention:
        raise InputError("this Megatron model's layers are not those of Llama, Qwen or Qwen-MoE")
    by_name: dict[str, dict[int, _Shard]] = {}
    for shards in (all_shards[owner], *all_shards):  # what the owner has needs no sending
        for name, shard in shards.items():
            by_name.setdefault(name, {}).setdefault(shard.position, shard)
    if unknown := [name for name in by_name if not _translate(name)]:
        raise InputError(f"the Megatron tensor {unknown[0]} has no counterpart in Llama, Qwen or Qwen-MoE")
    ordered = {name: [shards[index] for index in range(shards[0].total)] for name, shards in by_name.items()}
    meta_shards = {name: [torch.empty(s.shape, device="meta") for s in shards] for name, shards in ordered.items()}
    shapes = {stored: tuple(t.shape) for name in by_name for stored, t in _join_shards(name, meta_shards[name], config)}
    device = torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")

    def tensors(wanted: Collection[str] | None) -> Iterator[NamedTensor]:
        for name, shards in ordered.items():
            received = []
            for shard in shards:
                if rank == owner == shard.rank:
                    received.append(own[name].detach().to(device))
                elif rank == owner:
                    received.append(torch.empty(shard.shape, dtype=shard.dtype, device=device))
                    dist.recv(received[-1], shard.rank)
                elif rank == shard.rank:
                    dist.send(own[name].detach().to(device).contiguous(), owner)
            if rank == owner:
                yield from (t for t in _join_shards(name, received, config) if wanted is None or t[0] in wanted)

    padded = ("model.embed_tokens.weight", "lm_head.weight")
    return TensorSource(shapes, tensors, has_stored_names=True, collective=len(all_shards) > 1, padded=padded)


def _local_parameters(chunks: list[Any]) -> Iterator[NamedTensor]:
    """Yield this rank's parameters, with layers and experts numbered through the whole model."""
    for chunk in chunks:
        for name, tensor in chunk.named_parameters():
            if found := re.match(r"decoder\.layers\.(\d+)\.(.*)", name):
                layer, rest = chunk.decoder.layers[int(found[1])], found[2]
                sequential = re.fullmatch(r"mlp\.experts\.local_experts\.(?P<index>\d+)\.(?P<own>.*)", rest)
                if expert := sequential or re.fullmatch(r"mlp\.experts\.(?P<own>linear_fc\d\.\D+)(?P<index>\d+)", rest):
                    rest = f"mlp.experts.{layer.mlp.local_expert_indices[int(expert['index'])]}.{expert['own']}"
                name = f"decoder.layers.{layer.layer_number - 1}.{rest}"
            yield name, tensor


def _translate(name: str) -> tuple[str, int | None] | None:
    return next(((found.expand(to), axis) for own, to, axis in _RULES if (found := re.fullmatch(own, name))), None)


def _describe(name: str, tensor: torch.Tensor) -> _Shard:
    from megatron.core import parallel_state as state

    if (_translate(name) or ("", None))[1] is None:
        index, count = 0, 1
    elif ".experts." in name:
        index, count = state.get_expert_tensor_parallel_rank(), state.get_expert_tensor_parallel_world_size()
    else:
        index, count = state.get_tensor_model_parallel_rank(), state.get_tensor_model_parallel_world_size()
    return _Shard(rank=dist.get_rank(), position=index, total=count, shape=tuple(tensor.shape), dtype=tensor.dtype)


def _join_shards(name: str, shards: list[torch.Tensor], config: Any) -> list[NamedTensor]:
    """Return the checkpoint's tensors that these shards make up. It empties `shards`, to free them."""
    stored, axis = _translate(name) or ("", None)
    if "linear_fc1." in name and "{}" in stored:  # each shard has its rows of the gate, and then those of the rest
        halves = zip(*(shard.chunk(2) for shard in shards), strict=True)
        found = [(stored.format(part), torch.cat(half)) for part, half in zip(("gate", "up"), halves, strict=True)]
        shards.clear()
        return found
    whole = torch.cat(shards, axis) if axis is not None and len(shards) > 1 else shards[0]
    shards.clear()
    if "{}" not in stored:
        return [(stored, whole)]
    # Each group of heads has its queries, then its key, then its value.
    groups, width = config.num_query_groups, config.kv_channels
    parts = whole.unflatten(0, (groups, -1)).split([config.num_attention_heads // groups * width, width, width], 1)
    return [(stored.format(kind), part.flatten(0, 1)) for kind, part in zip("qkv", parts, strict=True)]
