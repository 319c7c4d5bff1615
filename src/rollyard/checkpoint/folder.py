"""Reads and writes checkpoints, which are folders of safetensors files."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rollyard.checkpoint.tensors import NamedTensor, TensorSource, buckets
from rollyard.errors import InputError

INDEX_FILE = "model.safetensors.index.json"


def _locate(name: str) -> Path:
    """Return the folder with this name, or that of a model that has been downloaded from the hub."""
    if not (path := Path(name)).is_dir():
        from transformers.utils import cached_file

        try:
            return Path(cached_file(name, "config.json", local_files_only=True) or "").parent
        except (OSError, ValueError) as error:
            raise InputError(f"{name} is not a folder") from error
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def read_folder(name: str) -> TensorSource:
    folder = _locate(name)
    files = sorted(folder.glob("*.safetensors"))
    if (folder / INDEX_FILE).is_file():
        weight_map = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{folder / INDEX_FILE} has no weight_map")
        files = [folder / file for file in sorted(set(map(str, weight_map.values())))]
    if not files:
        raise InputError(f"{folder} has no .safetensors file")
    return read_files(files)


def read_files(files: list[Path]) -> TensorSource:
    weight_map: dict[str, Path] = {}
    shapes = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if weight_map.setdefault(name, path) != path:
                        raise InputError(f"{name} is in both {weight_map[name]} and {path}")
                    shapes[name] = tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read: {error}") from error

    def tensors(wanted: Collection[str] | None) -> Iterator[NamedTensor]:
        for name in weight_map if wanted is None else wanted:
            with safe_open(weight_map[name], "pt") as file:  # opened anew, to unmap the earlier tensors' pages
                yield name, file.get_tensor(name)

    return TensorSource(shapes, tensors, has_stored_names=True)


def write_folder(folder: Path, tensors: Iterable[NamedTensor], config: Any) -> int:
    """Write one file for each bucket, and return the tensors' size in bytes."""
    weight_map, size = {}, 0
    for number, bucket in enumerate(buckets(tensors)):
        path = folder / f"model-{number:05d}.safetensors"
        shard: dict[str, torch.Tensor] = {}
        while bucket:
            name, tensor = bucket.pop()
            shared = any(tensor.data_ptr() == other.data_ptr() for other in shard.values())
            shard[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=shared).contiguous()
            weight_map[name] = path.name
            size += tensor.nbytes
            del tensor
        try:
            save_file(shard, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        path.chmod(folder.stat().st_mode & 0o666)
        shard.clear()
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
    if config:
        config.to_json_file(folder / "config.json")
    return size
