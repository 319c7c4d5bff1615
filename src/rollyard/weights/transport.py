"""Sends tensors through a folder, a broadcast or IPC handles. They are validated before any replica pauses."""

import base64
import contextlib
import functools
import io
import itertools
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.multiprocessing.reductions import reduce_tensor

from rollyard.checkpoint import delta, lora
from rollyard.checkpoint.folder import read_folder, write_folder
from rollyard.checkpoint.schema import ModelSchema, validate, validated_tensors, with_ties
from rollyard.checkpoint.sources import open_source
from rollyard.checkpoint.tensors import NamedTensor, buckets
from rollyard.engines.control import Bucket, dtype_name, specs_of
from rollyard.errors import InputError, RollyardError, describe, log
from rollyard.weights.broadcast import BroadcastGroup
from rollyard.weights.update import FleetCall, PendingUpdate, UpdateOutcome, UpdatePlan, UpdateTarget, is_adapter

SOURCE_MODEL = "the model"  # names a schema that was built from the source's own config
DEVICE_ARGUMENT = 6  # of torch's `rebuild_cuda_tensor`


class TensorTransport:
    """Sends updates, and keeps what lasts between them: the schema, the current folder and the process group."""

    def __init__(self, model: str | None, trust_remote_code: bool) -> None:
        self._model, self._trust_remote_code = model, trust_remote_code
        self._schema: ModelSchema | None = None
        self._folders: list[Path] = []
        self._group = BroadcastGroup()

    def send(self, weights: Any, transport: str, update: PendingUpdate) -> tuple[UpdateOutcome, int]:
        """Return the fleet's report, and the bytes that went to each replica."""
        source = None if is_adapter(weights) else open_source(weights)
        if self._schema is None or self._schema.name == SOURCE_MODEL:
            self._schema = self._find_schema(update.plan, source and source.config)
        schema = self._schema
        source = source or lora.merged_folder(Path(weights).expanduser(), self._model, schema)
        if source.collective and not source.all_ranks_read:
            raise InputError("these weights are sharded, so every rank must take part: use a rollyard.SharedYard")
        if schema is None:
            if source.padded:
                raise InputError("Megatron pads the vocabulary: give the yard a model, to know its size")
            _warn_unchecked()
        validate(source, schema)
        dtype = dtype_name(update.options.dtype) if update.options.dtype else update.engine_dtype
        self._remove_folders(keep=update.plan.folder)
        try:
            with torch.no_grad():
                tensors = validated_tensors(source, schema, dtype)
                if transport == "folder":
                    if schema and update.plan.copies_ties:
                        tensors = with_ties(tensors, schema)
                    return self._send_folder(tensors, update)
                if source.shapes is None:  # it can be read only once, and must be validated before any is sent
                    folder, _ = self._write(tensors, None, update.version)
                    tensors = read_folder(str(folder)).tensors(None)
                return self._send_buckets(tensors, update, broadcast=transport == "broadcast")
        except RollyardError:
            self._remove_folders(keep=update.plan.folder)
            raise

    def close(self) -> None:
        self._remove_folders(keep=None)
        self._group.close()

    def _find_schema(self, plan: UpdatePlan, source_config: Any) -> ModelSchema | None:
        """Prefer the model that the engines serve, because the yard's model need only share its tokenizer."""
        config, name = source_config, SOURCE_MODEL
        for candidate in filter(None, (*plan.models, self._model)):
            with contextlib.suppress(OSError, ValueError):
                options = {"trust_remote_code": self._trust_remote_code, "local_files_only": candidate != self._model}
                config, name = transformers.AutoConfig.from_pretrained(candidate, **options), candidate
                break
        if config is None:
            return None
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantized, so its engines need a checkpoint with scales: pass such a folder")
        try:
            return ModelSchema(config, name, trust_remote_code=self._trust_remote_code)
        except Exception as error:
            log.warning("transformers cannot build %s: %s", name, describe(error))
            return None

    def _write(self, tensors: Iterator[NamedTensor], root: Path | None, version: int) -> tuple[Path, int]:
        """Write a checkpoint to a new folder under `root`, and return the folder and the tensors' bytes."""
        try:
            if root is not None:
                root.mkdir(parents=True, exist_ok=True)
            self._folders.append(folder := Path(tempfile.mkdtemp(prefix=f"rollyard-weights-{version}-", dir=root)))
            if root is not None:  # the engines may run as another user
                folder.chmod(root.stat().st_mode & 0o755 | 0o700)
            return folder, write_folder(folder, tensors, self._schema and self._schema.config)
        except OSError as error:
            where = root or tempfile.gettempdir()
            raise RollyardError(f"the weights cannot be written under {where} ({error}): pass folder=") from error

    def _send_folder(self, tensors: Iterator[NamedTensor], update: PendingUpdate) -> tuple[UpdateOutcome, int]:
        plan, options, dtype = update.plan, update.options, update.engine_dtype
        root = None if options.folder is None else Path(options.folder).expanduser().absolute()
        folder, size = self._write(tensors, root, update.version)
        delta_file = None
        takes_delta = any(target.traits.applies_changes for target in plan.targets)
        if takes_delta and dtype and plan.folder and not plan.copies_ties:
            with contextlib.suppress(InputError, OSError):  # without a delta, replicas load the whole folder
                if delta.write(read_folder(plan.folder), read_folder(str(folder)), dtype, folder / "changes"):
                    delta_file = str(folder / "changes")
        outcome = update.call_fleet("load", update.version, options.mode, str(folder), delta_file).result()
        self._remove_folders(keep=str(folder))  # a replica that restarts needs the current weights
        return outcome, os.path.getsize(delta_file) if delta_file and outcome.by_changes else size

    def _remove_folders(self, keep: str | None) -> None:
        for folder in [folder for folder in self._folders if str(folder) != keep]:
            shutil.rmtree(folder, ignore_errors=True)
            self._folders.remove(folder)

    def _send_buckets(
        self, tensors: Iterator[NamedTensor], update: PendingUpdate, broadcast: bool
    ) -> tuple[UpdateOutcome, int]:
        call_fleet, targets = update.call_fleet, update.plan.targets
        head = [next(tensors)]  # popped below, so that the first tensor is freed like the others
        device, size = head[0][1].device, 0

        def remaining(replicas: list[int]) -> list[UpdateTarget]:
            """Go on with the replicas that have not failed. A broadcast needs a group without the others."""
            left = [target for target in update.plan.targets if target.replica in replicas]
            if broadcast and left:
                self._group.join(left, device, call_fleet)
            return left

        if broadcast:
            self._group.join(targets, device, call_fleet)
        else:
            check_handles(targets, device)
        beginning = call_fleet("begin", update.version, update.options.mode, [t.replica for t in targets], broadcast)
        try:
            targets = remaining(beginning.result())
            for bucket in buckets(itertools.chain((head.pop() for _ in range(1)), tensors)):
                if not targets:
                    break
                size += sum(tensor.nbytes for _, tensor in bucket)
                if broadcast:
                    targets = remaining(self._group.send(bucket, call_fleet))
                else:
                    targets = remaining(send_handles(bucket, targets, call_fleet))
        except BaseException as error:
            self._group.close()
            ending = call_fleet("end", describe(error))
            if not isinstance(error, Exception):
                raise
            try:
                ending.result()
            except RollyardError as fleet_error:
                raise fleet_error from error
            raise
        return call_fleet("end").result(), size


@functools.cache
def _warn_unchecked() -> None:
    log.warning("the names and shapes of the weights cannot be checked: give the yard the engines' model")


def check_handles(targets: list[UpdateTarget], device: torch.device) -> None:
    for target in targets:
        if target.traits.protocol is None or (target.traits.protocol == "vllm" and device.type != "cuda"):
            raise InputError(f"{target.name} takes no handles of tensors on {device}: use the transport 'folder'")


def send_handles(bucket: list[NamedTensor], targets: list[UpdateTarget], call_fleet: FleetCall) -> Any:
    """Return the replicas that took the bucket."""
    specs = specs_of(bucket)
    handles = {protocol: _make_handles(protocol, bucket) for protocol in {t.traits.protocol for t in targets}}
    messages = {target.replica: Bucket(specs, handles=handles[target.traits.protocol]) for target in targets}
    return call_fleet("deliver", messages).result()


def _make_handles(protocol: str | None, bucket: list[NamedTensor]) -> Any:
    """Serialise a bucket. It may replace the tensors with copies, so keep it until the engine has answered."""
    if protocol == "embedded":
        return bucket  # not a copy, so that emptying it frees the tensors even if the message is still held
    for index, (name, tensor) in enumerate(bucket):
        # A pickle holds a view's whole storage, and not every allocator's memory can be shared.
        bucket[index] = name, tensor.clone(memory_format=torch.contiguous_format)
    del tensor
    if (device := bucket[0][1].device).type == "cuda":
        torch.cuda.synchronize(device)
    data = io.BytesIO()
    if protocol == "vllm":
        pickle.dump([{_uuid(tensor): reduce_tensor(tensor)[1]} for _, tensor in bucket], data)
    else:
        _SglangPickler(data).dump(bucket)
    return base64.b64encode(data.getbuffer()).decode()


def _uuid(tensor: torch.Tensor) -> str:
    return str(torch.cuda.get_device_properties(tensor.device).uuid)


class _SglangPickler(pickle.Pickler):
    """Names a GPU by its UUID, because another process may number the GPUs differently."""

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return NotImplemented
        rebuild, arguments = reduce_tensor(value)
        return rebuild, (*arguments[:DEVICE_ARGUMENT], _uuid(value), *arguments[DEVICE_ARGUMENT + 1 :])
