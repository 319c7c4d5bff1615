"""LoRA adapters, merged into their base one tensor at a time. The trainer's own tensors are never changed."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollyard.checkpoint.folder import read_files, read_folder, read_json
from rollyard.checkpoint.parts import Named, Parts
from rollyard.checkpoint.schema import ModelSchema
from rollyard.errors import InputError

PREFIX = "base_model.model."
ROWS = 1024  # that are held in float32 at a time
_ADAPTER_TENSOR = re.compile(r"\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)\b")


class Patch(NamedTuple):
    """The names of an adapter's tensors for one weight."""

    a: str
    b: str
    scale: float
    transposed: bool  # whether the weight's rows are its inputs
    magnitude: str | None  # DoRA's


def merged_model(model: torch.nn.Module, parts: Parts, unwrapped: Callable[[str], str]) -> Parts:
    """With the adapters that are active. A model without any is left as it is."""
    configs = next((found for module in model.modules() if (found := vars(module).get("peft_config"))), None)
    layers: dict[str, Any] = {unwrapped(f"{path}."): module for path, module in model.named_modules()}
    if not (configs or any(hasattr(layer, "lora_A") for layer in layers.values())):
        return parts
    for config in (configs or {}).values():
        _check_plain(config.to_dict(), "the model's adapter")
    assert parts.shapes
    names = {
        name: name for name in parts.shapes if not re.search(rf"{_ADAPTER_TENSOR.pattern}|\.modules_to_save\.", name)
    }
    patches: dict[str, list[Patch]] = {}
    for path, layer in layers.items():
        active = [] if getattr(layer, "disable_adapters", True) else layer.active_adapters
        if hasattr(layer, "lora_A"):
            for name in (name for name in active if name in layer.scaling and name not in layer.merged_adapters):
                embeds = name in layer.lora_embedding_A
                a, b = (f"{path}lora_embedding_{x}.{name}" if embeds else f"{path}lora_{x}.{name}.weight" for x in "AB")
                dora = f"{path}lora_magnitude_vector.{name}.weight" if layer.use_dora.get(name) else None
                patch = Patch(a, b, layer.scaling[name], embeds or getattr(layer, "fan_in_fan_out", False), dora)
                patches.setdefault(f"{path}base_layer.weight", []).append(patch)
        elif hasattr(layer, "original_module") and active and active[0] in layer.modules_to_save:
            for name in [name for name in names if name.startswith(f"{path}original_module.")]:
                names[name.replace(".original_module.", f".modules_to_save.{active[0]}.")] = names.pop(name)
    plain = {
        given: re.sub(r"\.(base_layer|original_module)\.", ".", n.removeprefix(PREFIX)) for given, n in names.items()
    }
    return _merged(parts, plain, parts, patches)


def merged_folder(folder: Path, model: str | None, skeleton: ModelSchema | None) -> Parts:
    """A saved adapter, on the base that it names, or else on `model`."""
    config = read_json(path := folder / "adapter_config.json")
    _check_plain(config, str(path))
    try:
        base = read_folder(str(config.get("base_model_name_or_path") or model))
    except InputError as error:
        if not model:
            raise InputError(f"the base model of {folder} cannot be read ({error}): give the yard a model") from error
        base = read_folder(model)
    adapter = read_files([folder / "adapter_model.safetensors"])
    assert adapter.shapes is not None and base.shapes
    stored = {(skeleton and skeleton.known_as(name)) or name: name for name in base.shapes}

    def in_base(name: str) -> str:
        name = name.removeprefix(PREFIX).replace(".base_layer.", ".")
        return stored.get(skeleton.renames.get(name, name) if skeleton else name, name)

    patches = {}
    for a in adapter.shapes:
        if found := re.fullmatch(r"(.*)\.lora_(embedding_)?A(\.weight)?", a):
            layer, dora = found[1], f"{found[1]}.lora_magnitude_vector" if config.get("use_dora") else None
            b, transposed = f"{layer}.lora_{found[2] or ''}B{found[3] or ''}", found[2] or config.get("fan_in_fan_out")
            scale = _scale(config, layer, adapter.shapes[a][0], path)
            patches[in_base(f"{layer}.weight")] = [Patch(a, b, scale, bool(transposed), dora)]
    saved = {in_base(name): name for name in adapter.shapes if not _ADAPTER_TENSOR.search(name)}
    shapes = base.shapes | {name: adapter.shapes[own] for name, own in saved.items()}

    def tensors(wanted: Collection[str] | None) -> Iterator[Named]:
        for name in shapes if wanted is None else wanted:
            yield name, next(adapter.tensors([saved[name]]) if name in saved else base.tensors([name]))[1]

    return _merged(Parts(shapes, tensors, stored=True), {name: name for name in shapes}, adapter, patches)


def _check_plain(config: Mapping[str, Any], where: str) -> None:
    if (kind := str(getattr(config.get("peft_type"), "value", config.get("peft_type")))) != "LORA":
        raise InputError(f"{where} is of the kind {kind}, and only LoRA can be merged")
    for name in (
        "lora_bias",
        "target_parameters",
        "layer_replication",
        "trainable_token_indices",
        "alora_invocation_tokens",
        "use_qalora",
    ):
        if config.get(name):
            raise InputError(f"{where} uses {name}, which cannot be merged here: pass the merged model")


def _scale(config: Mapping[str, Any], layer: str, rank: int, path: Path) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer.removeprefix(PREFIX)))
        return float(next(own, config["lora_alpha"])) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(f"{path} has no usable lora_alpha") from error


def _merged(base: Parts, names: Mapping[str, str], adapter: Parts, patches: Mapping[str, list[Patch]]) -> Parts:
    """`names` has the base's tensors that are to be given, and their names."""
    assert base.shapes and adapter.shapes is not None
    for name, own in patches.items():
        for patch in own:
            a, b = adapter.shapes.get(patch.a, (0,)), adapter.shapes.get(patch.b, (0,))
            product = (b[0], a[-1])[:: -1 if patch.transposed else 1]
            if base.shapes.get(name) != product or b[-1] != a[0] or (patch.magnitude or patch.a) not in adapter.shapes:
                raise InputError(f"the adapter's {patch.a} does not fit a {name} of the shape {base.shapes.get(name)}")

    def tensors(wanted: Collection[str] | None) -> Iterator[Named]:
        given = dict.fromkeys(name for name, plain in names.items() if wanted is None or plain in wanted)
        needed = {n: None for name in given for p in patches.get(name, ()) for n in (p.a, p.b, p.magnitude) if n}
        small = dict(adapter.tensors(needed))
        for name, tensor in base.tensors(given):
            for patch in patches.get(name, ()):
                tensor = _patched(tensor, patch, small)
            yield names[name], tensor
            del tensor

    return Parts({plain: base.shapes[name] for name, plain in names.items()}, tensors, base.stored, base.collective)


def _patched(weight: torch.Tensor, patch: Patch, adapter: Mapping[str, torch.Tensor]) -> torch.Tensor:
    result = torch.empty_like(weight)
    source, target = (weight.T, result.T) if patch.transposed else (weight, result)
    a, b = (adapter[name].to(weight.device, torch.float32) for name in (patch.a, patch.b))
    for start in range(0, len(source), ROWS):
        rows = slice(start, start + ROWS)
        merged = torch.addmm(source[rows].float(), b[rows], a, alpha=patch.scale)
        if patch.magnitude:
            merged *= adapter[patch.magnitude][rows, None].to(merged) / merged.norm(dim=1, keepdim=True)
        target[rows] = merged
    return result
