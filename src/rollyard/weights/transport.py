"""Tensors on their way, by a folder, a broadcast or handles. They are checked before any replica pauses."""

import contextlib
import functools
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from rollyard.checkpoint import delta as changes
from rollyard.checkpoint import lora
from rollyard.checkpoint.folder import read_folder, write_folder
from rollyard.checkpoint.parts import Named, buckets
from rollyard.checkpoint.schema import ModelSchema
from rollyard.checkpoint.sources import parts_of
from rollyard.checkpoint.validation import check, checked, with_ties
from rollyard.engines.control import Bucket, TensorSpec, UpdateOutcome, UpdatePlan, UpdateTarget
from rollyard.errors import InputError, RollyardError, describe
from rollyard.weights import broadcast
from rollyard.weights.handles import check_handles, handles
from rollyard.weights.sender import Step, is_adapter
from rollyard.weights.update import DTYPES, UpdateOptions, dtype_name

log = logging.getLogger("rollyard")
OWN_CONFIG = "the model"


class TensorTransport:
    def __init__(self, model: str | None, trust_remote_code: bool) -> None:
        self._model, self._trust = model, trust_remote_code
        self._skeleton: ModelSchema | None = None
        self._folders: list[Path] = []
        self._group: broadcast.BroadcastGroup | None = None

    def carry(
        self, source: Any, shipment: UpdateOptions, transport: str, version: int, survey: UpdatePlan, step: Step
    ) -> tuple[UpdateOutcome, int]:
        """Returns also the bytes that went to each replica."""
        parts = None if is_adapter(source) else parts_of(source)
        if self._skeleton is None or self._skeleton.name == OWN_CONFIG:
            self._skeleton = self._find_skeleton(survey, parts and parts.config)
        skeleton = self._skeleton
        parts = parts or lora.merged_folder(Path(source).expanduser(), self._model, skeleton)
        if parts.collective and not parts.lent:
            raise InputError("these weights are sharded, so every rank must take part: use a rollyard.SharedYard")
        if skeleton is None:
            if parts.padded:
                raise InputError("Megatron pads the vocabulary: give the yard a model, to know its size")
            _warn_unchecked()
        check(parts, skeleton)
        stated = {dtype_name(target.traits.dtype) for target in survey.targets}
        theirs = stated.pop() if len(stated) == 1 and stated <= set(DTYPES) else None
        dtype = dtype_name(shipment.dtype) if shipment.dtype else theirs
        self._tidy(survey.folder)
        try:
            with torch.no_grad():
                tensors = checked(parts, skeleton, dtype)
                if transport == "folder":
                    if skeleton and survey.copies_ties:
                        tensors = with_ties(tensors, skeleton)
                    return self._by_folder(tensors, shipment, version, survey, theirs, step)
                if parts.shapes is None:  # all of it must have been seen before any of it is sent
                    tensors = read_folder(str(self._write(tensors, None, version)[0])).tensors(None)
                return self._in_buckets(tensors, shipment, transport == "broadcast", version, survey, step)
        except RollyardError:
            self._tidy(survey.folder)
            raise

    def close(self) -> None:
        self._tidy(None)
        self._leave_group()

    def _find_skeleton(self, survey: UpdatePlan, own_config: Any) -> ModelSchema | None:
        """From what the engines serve if that can be read here, as the yard's model need only share its tokenizer."""
        config, name = own_config, OWN_CONFIG
        for candidate in filter(None, (*survey.models, self._model)):
            with contextlib.suppress(OSError, ValueError):
                options = {"trust_remote_code": self._trust, "local_files_only": candidate != self._model}
                config, name = transformers.AutoConfig.from_pretrained(candidate, **options), candidate
                break
        if config is None:
            return None
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantized, so its engines need a checkpoint with scales: pass such a folder")
        try:
            return ModelSchema(config, name, trust_remote_code=self._trust)
        except Exception as error:
            log.warning("transformers cannot build %s: %s", name, describe(error))
            return None

    def _write(self, tensors: Iterator[Named], root: str | os.PathLike[str] | None, version: int) -> tuple[Path, int]:
        try:
            if root is not None:
                (root := Path(root).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
            self._folders.append(folder := Path(tempfile.mkdtemp(prefix=f"rollyard-weights-{version}-", dir=root)))
            if root is not None:  # the engines may run as another user
                folder.chmod(root.stat().st_mode & 0o755 | 0o700)
            return folder, write_folder(folder, tensors, self._skeleton and self._skeleton.config)
        except OSError as error:
            where = root or tempfile.gettempdir()
            raise RollyardError(f"the weights cannot be written under {where} ({error}): pass folder=") from error

    def _by_folder(
        self,
        tensors: Iterator[Named],
        shipment: UpdateOptions,
        version: int,
        survey: UpdatePlan,
        dtype: str | None,
        step: Step,
    ) -> tuple[UpdateOutcome, int]:
        (folder, size), file = self._write(tensors, shipment.folder, version), None
        able = [target.traits.applies_changes for target in survey.targets]
        if any(able) and dtype and survey.folder and not survey.copies_ties:
            with contextlib.suppress(InputError, OSError):  # the folder serves without them
                if changes.write(read_folder(survey.folder), read_folder(str(folder)), dtype, folder / "changes"):
                    file = str(folder / "changes")
        outcome: UpdateOutcome = step("load", version, shipment.mode, str(folder), file).result()
        self._tidy(str(folder))
        return outcome, os.path.getsize(file) if file and outcome.by_changes else size

    def _tidy(self, kept: str | None) -> None:
        """The current weights stay, for a replica that restarts."""
        for folder in [folder for folder in self._folders if str(folder) != kept]:
            shutil.rmtree(folder, ignore_errors=True)
            self._folders.remove(folder)

    def _in_buckets(
        self,
        tensors: Iterator[Named],
        shipment: UpdateOptions,
        together: bool,
        version: int,
        survey: UpdatePlan,
        step: Step,
    ) -> tuple[UpdateOutcome, int]:
        head, targets = [next(tensors)], {target.replica: target for target in survey.targets}
        device, size = head[0][1].device, 0
        if together:
            self._join(survey.targets, device, step)
        for target in () if together else survey.targets:
            check_handles(target.traits.protocol, target.name, device)
        asked = step("begin", version, shipment.mode, list(targets), together)
        try:
            if (present := asked.result()) and together:
                self._join([targets[index] for index in present], device, step)
            for bucket in buckets(itertools.chain((head.pop() for _ in range(1)), tensors)):
                if not present:
                    break
                specs = [TensorSpec(name, dtype_name(tensor.dtype), tuple(tensor.shape)) for name, tensor in bucket]
                size += sum(tensor.nbytes for _, tensor in bucket)
                if together:
                    assert self._group
                    asked = step("deliver", dict.fromkeys(present, Bucket(specs, self._group.meeting.name)))
                    self._group.send([tensor for _, tensor in bucket], asked)
                    if (left := asked.result()) != present and left:
                        self._join([targets[index] for index in left], device, step)
                else:
                    forms = {kind: handles(kind, bucket) for kind in {targets[i].traits.protocol for i in present}}
                    asked = step(
                        "deliver", {i: Bucket(specs, None, forms[targets[i].traits.protocol]) for i in present}
                    )
                    asked.result()
                    forms.clear()
                present = asked.result()
        except BaseException as error:
            self._leave_group()
            ending = step("end", describe(error))
            if not isinstance(error, Exception):
                raise
            try:
                ending.result()
            except RollyardError as outcome:
                raise outcome from error
            raise
        return step("end").result(), size

    def _join(self, targets: list[UpdateTarget], device: torch.device, step: Step) -> None:
        if self._group and (self._group.members, self._group.device) == (broadcast.members(targets), device):
            return
        self._leave_group()
        group = broadcast.BroadcastGroup(targets, device)
        try:
            group.form(joining := step("join", group.meeting, group.ranks))
            joining.result()
        except BaseException:
            group.close()
            raise
        self._group = group

    def _leave_group(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()


@functools.cache
def _warn_unchecked() -> None:
    log.warning("the names and shapes of the weights cannot be checked: give the yard the engines' model")
