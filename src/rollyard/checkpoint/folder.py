"""Checkpoints as folders of safetensors files."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rollyard.checkpoint.parts import Named, Parts, buckets
from rollyard.errors import InputError

INDEX = "model.safetensors.index.json"


def locate(name: str) -> Path:
    """A folder, or a model of the hub that has been downloaded."""
    if not (path := Path(name)).is_dir():
        from transformers.utils import cached_file

        try:
            return Path(cached_file(name, "config.json", local_files_only=True) or "").parent
        except (OSError, ValueError) as error:
            raise InputError(f"{name} is not a folder") from error
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return found


def read_folder(name: str) -> Parts:
    folder = locate(name)
    files = sorted(folder.glob("*.safetensors"))
    if (folder / INDEX).is_file():
        listed = read_json(folder / INDEX).get("weight_map")
        if not isinstance(listed, dict):
            raise InputError(f"{folder / INDEX} has no weight_map")
        files = [folder / file for file in sorted(set(map(str, listed.values())))]
    if not files:
        raise InputError(f"{folder} has no .safetensors file")
    return read_files(files)


def read_files(files: list[Path]) -> Parts:
    homes: dict[str, Path] = {}
    shapes = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if homes.setdefault(name, path) != path:
                        raise InputError(f"{name} is in both {homes[name]} and {path}")
                    shapes[name] = tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read: {error}") from error

    def tensors(wanted: Collection[str] | None) -> Iterator[Named]:
        for name in homes if wanted is None else wanted:
            with safe_open(homes[name], "pt") as file:  # for each, so that the pages of those before it are let go
                yield name, file.get_tensor(name)

    return Parts(shapes, tensors, stored=True)


def write_folder(folder: Path, tensors: Iterable[Named], config: Any) -> int:
    """One file for each bucket. Returns the tensors' bytes."""
    homes, size, mode = {}, 0, folder.stat().st_mode & 0o666
    for number, bucket in enumerate(buckets(tensors)):
        path = folder / f"model-{number:05d}.safetensors"
        own: dict[str, torch.Tensor] = {}
        while bucket:
            name, tensor = bucket.pop()
            shared = any(tensor.data_ptr() == other.data_ptr() for other in own.values())
            own[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=shared).contiguous()
            homes[name], size = path.name, size + tensor.nbytes
            del tensor
        try:
            save_file(own, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        os.chmod(path, mode)
        own.clear()
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": homes}))
    if config:
        config.to_json_file(folder / "config.json")
    return size
