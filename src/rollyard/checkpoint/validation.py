"""Gives a source's tensors their stored names, and checks that each is known, has its shape, and comes once."""

import dataclasses
import difflib
from collections.abc import Iterator

import torch

from rollyard.checkpoint.schema import ModelSchema
from rollyard.checkpoint.tensors import NamedTensor, TensorSource
from rollyard.errors import InputError

TIE_SAMPLE_VALUES = 1 << 16  # how many values of two tied tensors are compared


def validate(source: TensorSource, schema: ModelSchema | None) -> None:
    """Raise what `validated_tensors` would, from the shapes alone. It reads only tied tensors, if one rank can."""
    if source.shapes is None or schema is None:
        return
    shapes = source.shapes
    tied = {*schema.ties, *schema.ties.values()}
    read = [name for name in shapes if schema.renames.get(name, name) in tied and not source.collective]
    if len(read) <= len(set(schema.ties.values())):  # each has one name only, so there is nothing to compare
        read = []

    def tensors(_: object) -> Iterator[NamedTensor]:
        yield from source.tensors(read) if read else ()
        yield from ((name, torch.empty(shape, device="meta")) for name, shape in shapes.items() if name not in read)

    for _ in validated_tensors(dataclasses.replace(source, tensors=tensors), schema):
        pass


def validated_tensors(
    source: TensorSource, schema: ModelSchema | None, dtype: str | None = None
) -> Iterator[NamedTensor]:
    """Yield the tensors as engines load them. Only matrices get `dtype`: engines keep some others in float32."""
    seen: set[str] = set()
    for name, tensor in _untied(_in_stored_form(source, schema), schema) if schema else source.tensors(None):
        if name in seen:
            raise InputError(f"the weights have {name} twice")
        seen.add(name)
        if dtype and tensor.ndim > 1 and tensor.is_floating_point():
            tensor = tensor.to(getattr(torch, dtype))
        yield name, tensor
        del tensor
    if not seen:
        raise InputError("the weights have no tensors")
    if schema and (missing := sorted(schema.required - seen)):
        raise InputError(f"the weights lack {len(missing)} of the tensors of {schema.name}, such as {missing[0]}")


def with_ties(tensors: Iterator[NamedTensor], schema: ModelSchema) -> Iterator[NamedTensor]:
    """Yield a tied tensor under each of its names."""
    for name, tensor in tensors:
        for each in (name, *(tied for tied, original in schema.ties.items() if original == name)):
            yield each, tensor
        del tensor


def _in_stored_form(source: TensorSource, schema: ModelSchema) -> Iterator[NamedTensor]:
    waiting: dict[str, torch.Tensor] = {}  # until all that are fused with them have come
    for given, tensor in source.tensors(None):
        if (name := schema.resolve_name(given)) is None:
            if schema.ignores(given):
                continue
            raise InputError(f"{schema.name} has no tensor {given}{_name_hint(given, schema)}")
        is_stored = name in schema.stored_shapes and (source.has_stored_names or name not in schema.module_shapes)
        shape = (schema.stored_shapes if is_stored else schema.module_shapes)[name]
        if given in source.padded:
            tensor = tensor[: shape[0]]
        if tuple(tensor.shape) != shape:
            raise InputError(f"{given} has the shape {tuple(tensor.shape)}, and in {schema.name} it has {shape}")
        if is_stored or name in schema.renames:
            yield name if is_stored else schema.renames[name], tensor
        else:
            waiting[name] = tensor
            if converted := _converted(waiting, schema):
                waiting.clear()
                while converted:
                    yield converted.popitem()
        del tensor


def _converted(tensors: dict[str, torch.Tensor], schema: ModelSchema) -> dict[str, torch.Tensor]:
    try:
        found = schema.stored_form(tensors)
    except (KeyError, ValueError, IndexError):
        return {}
    return found if all(schema.stored_shapes.get(name) == tuple(tensor.shape) for name, tensor in found.items()) else {}


def _untied(tensors: Iterator[NamedTensor], schema: ModelSchema) -> Iterator[NamedTensor]:
    """Yield a tied tensor once, under its original's name, whichever of its names the source has."""
    originals = set(schema.ties.values())
    first: dict[str, tuple[str, torch.Tensor]] = {}
    for name, tensor in tensors:
        original = schema.ties.get(name, name)
        if original in originals:
            sample = tensor.flatten()[:: tensor.numel() // TIE_SAMPLE_VALUES | 1].to(torch.float32, copy=True)
            other, known = first.setdefault(original, (name, sample))
            if other != name:
                if not (sample.is_meta or known.is_meta or sample.cpu().allclose(known.cpu(), 0, 0, equal_nan=True)):
                    raise InputError(f"{name} and {other} differ, but {schema.name} ties them, so it can hold only one")
                continue
        yield original, tensor
        del tensor


def _name_hint(name: str, schema: ModelSchema) -> str:
    if "lora_" in name or ".base_layer." in name:
        return ": for LoRA, pass the PEFT model or the adapter's folder"
    close = difflib.get_close_matches(name, schema.module_shapes, 1)
    return f"; it has {close[0]}" if close else ""
