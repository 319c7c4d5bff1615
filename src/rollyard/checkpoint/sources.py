"""Turns whatever a trainer passes as weights into a `TensorSource`."""

import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from rollyard.checkpoint import lora, megatron
from rollyard.checkpoint.folder import read_folder
from rollyard.checkpoint.tensors import NamedTensor, TensorSource
from rollyard.errors import InputError

_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.")


def unwrapped(name: str) -> str:
    """Remove what DDP, FSDP, compiling and activation checkpointing add to a name."""
    return _WRAPPERS.sub("", name)


def open_source(source: Any, owner: int = 0) -> TensorSource:
    """Open a model, named tensors or a folder. If it is sharded, every rank calls this, and `owner` gets it all."""
    if isinstance(source, TensorSource):
        return source
    if isinstance(source, str | os.PathLike):
        return read_folder(os.fspath(source))
    if chunks := megatron.chunks_of(source):
        return megatron.source_of(chunks, owner)
    if isinstance(source, torch.nn.Module):
        configs = (vars(module).get("config") for module in source.modules())
        config = next((config for config in configs if hasattr(config, "model_type")), None)
        return dataclasses.replace(lora.merged_model(source, _from_module(source), unwrapped), config=config)
    if isinstance(source, Mapping):
        return _from_items(source.items())
    if not isinstance(source, Iterable) or isinstance(source, torch.Tensor | bytes):
        raise InputError(f"weights must be a model, named tensors or a folder, not a {type(source).__name__}")
    if not isinstance(source, Iterator):
        return _from_items(source)
    head = list(itertools.islice(source, 1))
    first = _checked_pair(head[0])[1] if head else None
    if first is None or isinstance(first, torch.nn.Parameter):  # a model holds these anyway
        return _from_items(itertools.chain(head, source))

    def read_once(_: object) -> Iterator[NamedTensor]:
        for item in itertools.chain((head.pop() for _ in range(len(head))), source):
            yield _gathered(*_checked_pair(item))
            del item

    return TensorSource(None, read_once, collective=_is_sharded(first))


def _checked_pair(item: Any) -> NamedTensor:
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
        raise InputError(f"named tensors are pairs of a name and a tensor, not {str(item)[:60]}")
    if not isinstance(item[1], torch.Tensor):
        raise InputError(f"{item[0]} is a {type(item[1]).__name__}, not a tensor")
    if item[1].is_meta:
        raise InputError(f"{item[0]} is on the meta device, so it has no values")
    return unwrapped(item[0]), item[1]


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor") and tensor.device_mesh.size() > 1


def _gathered(name: str, tensor: Any) -> NamedTensor:
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # its shards may be offloaded
    return name, tensor


def _from_items(items: Iterable[Any]) -> TensorSource:
    by_name: dict[str, torch.Tensor] = {}
    for name, tensor in map(_checked_pair, items):
        if by_name.setdefault(name, tensor) is not tensor:
            raise InputError(f"the weights have {name} twice")

    def tensors(wanted: Collection[str] | None) -> Iterator[NamedTensor]:
        return (_gathered(name, tensor) for name, tensor in by_name.items() if wanted is None or name in wanted)

    shapes = {name: tuple(tensor.shape) for name, tensor in by_name.items()}
    return TensorSource(shapes, tensors, collective=any(map(_is_sharded, by_name.values())))


def _from_module(model: torch.nn.Module) -> TensorSource:
    units: list[Any] = [module for module in model.modules() if type(module).__name__ == "FullyShardedDataParallel"]
    if not units:
        return _from_items(item for item in model.state_dict().items() if isinstance(item[1], torch.Tensor))
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    # FSDP1 keeps each unit's parameters as one flat shard, and gathers a unit at a time.
    unit_params = {
        unit: {
            unwrapped(paths[info.module] + info.param_name): (info, tuple(shape))
            for info, shape in zip(flat._param_infos, flat._shapes, strict=True)
        }
        for unit in units
        if (flat := unit._flat_param) is not None
    }
    shapes = {name: shape for own in unit_params.values() for name, (_, shape) in own.items()}
    rest = {
        name: tensor
        for module, path in paths.items()
        for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if own not in (*module._non_persistent_buffers_set, "_flat_param")
        and not getattr(tensor, "_fsdp_flattened", False)
        and (name := unwrapped(path + own)) not in shapes
    }
    unsharded = _from_items(rest.items())

    def tensors(wanted: Collection[str] | None) -> Iterator[NamedTensor]:
        for unit, own in unit_params.items():
            if names := [name for name in own if wanted is None or name in wanted]:
                with unit.summon_full_params(unit, recurse=False, writeback=False):
                    for name in names:
                        yield name, getattr(own[name][0].module, own[name][0].param_name).detach().clone()
        yield from unsharded.tensors(wanted)

    return TensorSource(shapes | (unsharded.shapes or {}), tensors, collective=units[0].world_size > 1)
