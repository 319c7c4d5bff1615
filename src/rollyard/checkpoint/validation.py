"""A source's tensors under a checkpoint's names: each known, of the right shape, and there exactly once."""

import dataclasses
import difflib
from collections.abc import Iterator

import torch

from rollyard.checkpoint.parts import Named, Parts
from rollyard.checkpoint.schema import ModelSchema
from rollyard.errors import InputError

TIE_SAMPLE = 1 << 16  # values by which two tensors that should be one are compared


def check(parts: Parts, skeleton: ModelSchema | None) -> None:
    """Raise what `checked` would, without reading the tensors. Only tied ones are read, if one rank can do that."""
    if parts.shapes is None or skeleton is None:
        return
    shapes = parts.shapes
    tied = {*skeleton.ties, *skeleton.ties.values()}
    read = [name for name in shapes if skeleton.renames.get(name, name) in tied and not parts.collective]
    read *= len(read) > len(set(skeleton.ties.values()))

    def tensors(_: object) -> Iterator[Named]:
        yield from parts.tensors(read) if read else ()
        yield from ((name, torch.empty(shape, device="meta")) for name, shape in shapes.items() if name not in read)

    for _ in checked(dataclasses.replace(parts, tensors=tensors), skeleton):
        pass


def checked(parts: Parts, skeleton: ModelSchema | None, dtype: str | None = None) -> Iterator[Named]:
    """Only matrices are cast: the rest is small, and engines keep some of it in float32."""
    seen: set[str] = set()
    for name, tensor in _untied(_stored(parts, skeleton), skeleton) if skeleton else parts.tensors(None):
        if name in seen:
            raise InputError(f"the weights have {name} twice")
        seen.add(name)
        if dtype and tensor.ndim > 1 and tensor.is_floating_point():
            tensor = tensor.to(getattr(torch, dtype))
        yield name, tensor
        del tensor
    if not seen:
        raise InputError("the weights have no tensors")
    if skeleton and (missing := sorted(skeleton.required - seen)):
        raise InputError(f"the weights lack {len(missing)} of the tensors of {skeleton.name}, such as {missing[0]}")


def with_ties(tensors: Iterator[Named], skeleton: ModelSchema) -> Iterator[Named]:
    """A tied tensor under each of its names."""
    for name, tensor in tensors:
        for each in (name, *(tied for tied, original in skeleton.ties.items() if original == name)):
            yield each, tensor
        del tensor


def _stored(parts: Parts, skeleton: ModelSchema) -> Iterator[Named]:
    waiting: dict[str, torch.Tensor] = {}  # for others that they are stored together with
    for given, tensor in parts.tensors(None):
        if (name := skeleton.known_as(given)) is None:
            if skeleton.ignores(given):
                continue
            raise InputError(f"{skeleton.name} has no tensor {given}{_hint(given, skeleton)}")
        is_stored = name in skeleton.stored and (parts.stored or name not in skeleton.own)
        shape = (skeleton.stored if is_stored else skeleton.own)[name]
        if given in parts.padded:
            tensor = tensor[: shape[0]]
        if tuple(tensor.shape) != shape:
            raise InputError(f"{given} has the shape {tuple(tensor.shape)}, and in {skeleton.name} it has {shape}")
        if is_stored or name in skeleton.renames:
            yield name if is_stored else skeleton.renames[name], tensor
        else:
            waiting[name] = tensor
            if converted := _converted(waiting, skeleton):
                waiting.clear()
                while converted:
                    yield converted.popitem()
        del tensor


def _converted(tensors: dict[str, torch.Tensor], skeleton: ModelSchema) -> dict[str, torch.Tensor]:
    try:
        found = skeleton.stored_form(tensors)
    except (KeyError, ValueError, IndexError):
        return {}
    return found if all(skeleton.stored.get(name) == tuple(tensor.shape) for name, tensor in found.items()) else {}


def _untied(tensors: Iterator[Named], skeleton: ModelSchema) -> Iterator[Named]:
    """A tied tensor goes once, under the name that engines hold it by, whichever of its names the source has."""
    originals, first = set(skeleton.ties.values()), {}  # type: set[str], dict[str, tuple[str, torch.Tensor]]
    for name, tensor in tensors:
        original = skeleton.ties.get(name, name)
        if original in originals:
            sample = tensor.flatten()[:: tensor.numel() // TIE_SAMPLE | 1].to(torch.float32, copy=True)
            other, known = first.setdefault(original, (name, sample))
            if other != name:
                if not (sample.is_meta or known.is_meta or sample.cpu().allclose(known.cpu(), 0, 0, equal_nan=True)):
                    raise InputError(
                        f"{name} and {other} differ, but {skeleton.name} ties them, so it can hold only one"
                    )
                continue
        yield original, tensor
        del tensor


def _hint(name: str, skeleton: ModelSchema) -> str:
    if "lora_" in name or ".base_layer." in name:
        return ": for LoRA, pass the PEFT model or the adapter's folder"
    close = difflib.get_close_matches(name, skeleton.own, 1)
    return f"; it has {close[0]}" if close else ""
