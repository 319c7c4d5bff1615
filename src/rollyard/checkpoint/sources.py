"""From whatever a trainer has to `Parts`."""

import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from rollyard.checkpoint import lora, megatron
from rollyard.checkpoint.folder import read_folder
from rollyard.checkpoint.parts import Named, Parts
from rollyard.errors import InputError

_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.")


def unwrapped(name: str) -> str:
    """Without what DDP, FSDP, compiling and activation checkpoints put into a name."""
    return _WRAPPERS.sub("", name)


def parts_of(source: Any, owner: int = 0) -> Parts:
    """For a sharded source every rank calls this, and the one that is `owner` gets the whole tensors."""
    if isinstance(source, Parts):
        return source
    if isinstance(source, str | os.PathLike):
        return read_folder(os.fspath(source))
    if chunks := megatron.chunks_of(source):
        return megatron.parts_of(chunks, owner)
    if isinstance(source, torch.nn.Module):
        configs = (vars(module).get("config") for module in source.modules())
        config = next((config for config in configs if hasattr(config, "model_type")), None)
        return dataclasses.replace(lora.merged_model(source, _of_module(source), unwrapped), config=config)
    if isinstance(source, Mapping):
        return _of_held(source.items())
    if not isinstance(source, Iterable) or isinstance(source, torch.Tensor | bytes):
        raise InputError(f"weights must be a model, named tensors or a folder, not a {type(source).__name__}")
    if not isinstance(source, Iterator):
        return _of_held(source)
    head = list(itertools.islice(source, 1))
    first = _pair(head[0])[1] if head else None
    if first is None or isinstance(first, torch.nn.Parameter):  # a model holds these anyway
        return _of_held(itertools.chain(head, source))

    def once(_: object) -> Iterator[Named]:
        for item in itertools.chain((head.pop() for _ in range(len(head))), source):
            yield _whole(*_pair(item))
            del item

    return Parts(None, once, collective=_is_sharded(first))


def _pair(item: Any) -> Named:
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
        raise InputError(f"named tensors are pairs of a name and a tensor, not {str(item)[:60]}")
    if not isinstance(item[1], torch.Tensor):
        raise InputError(f"{item[0]} is a {type(item[1]).__name__}, not a tensor")
    if item[1].is_meta:
        raise InputError(f"{item[0]} is on the meta device, so it has no values")
    return unwrapped(item[0]), item[1]


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor") and tensor.device_mesh.size() > 1


def _whole(name: str, tensor: Any) -> Named:
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # its shards may be offloaded
    return name, tensor


def _of_held(items: Iterable[Any]) -> Parts:
    held: dict[str, torch.Tensor] = {}
    for name, tensor in map(_pair, items):
        if held.setdefault(name, tensor) is not tensor:
            raise InputError(f"the weights have {name} twice")

    def tensors(wanted: Collection[str] | None) -> Iterator[Named]:
        return (_whole(name, tensor) for name, tensor in held.items() if wanted is None or name in wanted)

    shapes = {name: tuple(tensor.shape) for name, tensor in held.items()}
    return Parts(shapes, tensors, collective=any(map(_is_sharded, held.values())))


def _of_module(model: torch.nn.Module) -> Parts:
    units: list[Any] = [module for module in model.modules() if type(module).__name__ == "FullyShardedDataParallel"]
    if not units:
        return _of_held(item for item in model.state_dict().items() if isinstance(item[1], torch.Tensor))
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    # FSDP's first form keeps each unit's parameters as one flat shard, and gathers a unit at a time.
    places = {
        unit: {
            unwrapped(paths[info.module] + info.param_name): (info, tuple(shape))
            for info, shape in zip(flat._param_infos, flat._shapes, strict=True)
        }
        for unit in units
        if (flat := unit._flat_param) is not None
    }
    shapes = {name: shape for own in places.values() for name, (_, shape) in own.items()}
    rest = {
        name: tensor
        for module, path in paths.items()
        for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if own not in (*module._non_persistent_buffers_set, "_flat_param")
        and not getattr(tensor, "_fsdp_flattened", False)
        and (name := unwrapped(path + own)) not in shapes
    }
    unsharded = _of_held(rest.items())

    def tensors(wanted: Collection[str] | None) -> Iterator[Named]:
        for unit, own in places.items():
            if names := [name for name in own if wanted is None or name in wanted]:
                with unit.summon_full_params(unit, recurse=False, writeback=False):
                    for name in names:
                        yield name, getattr(own[name][0].module, own[name][0].param_name).detach().clone()
        yield from unsharded.tensors(wanted)

    return Parts(shapes | (unsharded.shapes or {}), tensors, collective=units[0].world_size > 1)
