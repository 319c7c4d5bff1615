"""Merges LoRA adapters into their base, one tensor at a time. The trainer's own tensors are never changed."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollyard.checkpoint.folder import read_files, read_folder, read_json
from rollyard.checkpoint.schema import ModelSchema
from rollyard.checkpoint.tensors import NamedTensor, TensorSource
from rollyard.errors import InputError

PEFT_PREFIX = "base_model.model."
MERGE_ROWS = 1024  # the rows that are held in float32 at a time
_NOT_MERGEABLE = ["lora_bias", "target_parameters", "layer_replication", "trainable_token_indices"]
_NOT_MERGEABLE += ["alora_invocation_tokens", "use_qalora"]
_ADAPTER_TENSOR = re.compile(r"\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)\b")
_PEFT_WRAPPER = re.compile(r"\.(base_layer|original_module)\.")


class LoraPair(NamedTuple):
    """The names of an adapter's tensors for one weight."""

    a: str
    b: str
    scale: float
    transposed: bool  # whether the weight's rows are its inputs
    magnitude: str | None  # only with DoRA


def merged_model(model: torch.nn.Module, source: TensorSource, unwrapped: Callable[[str], str]) -> TensorSource:
    """Return the model's weights with its active adapters merged in. Without adapters, return `source`."""
    configs = next((found for module in model.modules() if (found := vars(module).get("peft_config"))), None)
    layers: dict[str, Any] = {unwrapped(f"{path}."): module for path, module in model.named_modules()}
    if not (configs or any(hasattr(layer, "lora_A") for layer in layers.values())):
        return source
    for config in (configs or {}).values():
        _check_mergeable(config.to_dict(), "the model's adapter")
    assert source.shapes
    names = {name: name for name in source.shapes if not (_ADAPTER_TENSOR.search(name) or ".modules_to_save." in name)}
    pairs: dict[str, list[LoraPair]] = {}
    for path, layer in layers.items():
        active = [] if getattr(layer, "disable_adapters", True) else layer.active_adapters
        if hasattr(layer, "lora_A"):
            for name in (name for name in active if name in layer.scaling and name not in layer.merged_adapters):
                embeds = name in layer.lora_embedding_A
                a, b = (f"{path}lora_embedding_{x}.{name}" if embeds else f"{path}lora_{x}.{name}.weight" for x in "AB")
                dora = f"{path}lora_magnitude_vector.{name}.weight" if layer.use_dora.get(name) else None
                transposed = embeds or getattr(layer, "fan_in_fan_out", False)
                pair = LoraPair(a, b, scale=layer.scaling[name], transposed=transposed, magnitude=dora)
                pairs.setdefault(f"{path}base_layer.weight", []).append(pair)
        elif hasattr(layer, "original_module") and active and active[0] in layer.modules_to_save:
            for name in [name for name in names if name.startswith(f"{path}original_module.")]:
                names[name.replace(".original_module.", f".modules_to_save.{active[0]}.")] = names.pop(name)
    plain = {key: _PEFT_WRAPPER.sub(".", name.removeprefix(PEFT_PREFIX)) for key, name in names.items()}
    return _merged_source(source, plain, source, pairs)


def merged_folder(folder: Path, model: str | None, schema: ModelSchema | None) -> TensorSource:
    """Merge a saved adapter into the base model that it names, or else into `model`."""
    config = read_json(path := folder / "adapter_config.json")
    _check_mergeable(config, str(path))
    try:
        base = read_folder(str(config.get("base_model_name_or_path") or model))
    except InputError as error:
        if not model:
            raise InputError(f"the base model of {folder} cannot be read ({error}): give the yard a model") from error
        base = read_folder(model)
    adapter = read_files([folder / "adapter_model.safetensors"])
    assert adapter.shapes is not None and base.shapes
    stored = {(schema and schema.resolve_name(name)) or name: name for name in base.shapes}

    def in_base(name: str) -> str:
        name = name.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
        return stored.get(schema.renames.get(name, name) if schema else name, name)

    pairs = {}
    for a in adapter.shapes:
        if found := re.fullmatch(r"(.*)\.lora_(embedding_)?A(\.weight)?", a):
            layer, embedding, suffix = found.groups("")
            pair = LoraPair(
                a=a,
                b=f"{layer}.lora_{embedding}B{suffix}",
                scale=_scale(config, layer, adapter.shapes[a][0], path),
                transposed=bool(embedding or config.get("fan_in_fan_out")),
                magnitude=f"{layer}.lora_magnitude_vector" if config.get("use_dora") else None,
            )
            pairs[in_base(f"{layer}.weight")] = [pair]
    saved = {in_base(name): name for name in adapter.shapes if not _ADAPTER_TENSOR.search(name)}
    shapes = base.shapes | {name: adapter.shapes[key] for name, key in saved.items()}

    def tensors(wanted: Collection[str] | None) -> Iterator[NamedTensor]:
        for name in shapes if wanted is None else wanted:
            yield name, next(adapter.tensors([saved[name]]) if name in saved else base.tensors([name]))[1]

    source = TensorSource(shapes, tensors, has_stored_names=True)
    return _merged_source(source, {name: name for name in shapes}, adapter, pairs)


def _check_mergeable(config: Mapping[str, Any], where: str) -> None:
    if (kind := str(getattr(config.get("peft_type"), "value", config.get("peft_type")))) != "LORA":
        raise InputError(f"{where} is of the kind {kind}, and only LoRA can be merged")
    for name in _NOT_MERGEABLE:
        if config.get(name):
            raise InputError(f"{where} uses {name}, which cannot be merged here: pass the merged model")


def _scale(config: Mapping[str, Any], layer: str, rank: int, path: Path) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        name = layer.removeprefix(PEFT_PREFIX)
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return float(next(matching, config["lora_alpha"])) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(f"{path} has no usable lora_alpha") from error


def _merged_source(
    base: TensorSource, names: Mapping[str, str], adapter: TensorSource, pairs: Mapping[str, list[LoraPair]]
) -> TensorSource:
    """Return a source that merges as it is read. `names` maps each tensor of the base to yield to its new name."""
    assert base.shapes and adapter.shapes is not None
    for name, weight_pairs in pairs.items():
        for pair in weight_pairs:
            a, b = adapter.shapes.get(pair.a, (0,)), adapter.shapes.get(pair.b, (0,))
            product = (a[-1], b[0]) if pair.transposed else (b[0], a[-1])
            if base.shapes.get(name) != product or b[-1] != a[0] or (pair.magnitude or pair.a) not in adapter.shapes:
                raise InputError(f"the adapter's {pair.a} does not fit a {name} of the shape {base.shapes.get(name)}")

    def tensors(wanted: Collection[str] | None) -> Iterator[NamedTensor]:
        given = dict.fromkeys(name for name, plain in names.items() if wanted is None or plain in wanted)
        needed = {n: None for name in given for p in pairs.get(name, ()) for n in (p.a, p.b, p.magnitude) if n}
        adapter_tensors = dict(adapter.tensors(needed))
        for name, tensor in base.tensors(given):
            for pair in pairs.get(name, ()):
                tensor = _merge(tensor, pair, adapter_tensors)
            yield names[name], tensor
            del tensor

    shapes = {plain: base.shapes[name] for name, plain in names.items()}
    return TensorSource(shapes, tensors, has_stored_names=base.has_stored_names, collective=base.collective)


def _merge(weight: torch.Tensor, pair: LoraPair, adapter: Mapping[str, torch.Tensor]) -> torch.Tensor:
    result = torch.empty_like(weight)
    source, target = (weight.T, result.T) if pair.transposed else (weight, result)
    a, b = (adapter[name].to(weight.device, torch.float32) for name in (pair.a, pair.b))
    for start in range(0, len(source), MERGE_ROWS):
        rows = slice(start, start + MERGE_ROWS)
        merged = torch.addmm(source[rows].float(), b[rows], a, alpha=pair.scale)
        if pair.magnitude:
            merged *= adapter[pair.magnitude][rows, None].to(merged) / merged.norm(dim=1, keepdim=True)
        target[rows] = merged
    return result
