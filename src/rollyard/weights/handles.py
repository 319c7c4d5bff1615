"""Serialises tensors for an engine on the trainer's machine. GPU tensors become IPC handles, and are not copied."""

import base64
import io
import pickle
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from rollyard.checkpoint.tensors import NamedTensor
from rollyard.engines.control import Bucket, UpdateTarget
from rollyard.errors import InputError
from rollyard.weights.update import FleetCall, specs_of

DEVICE_ARGUMENT = 6  # of torch's `rebuild_cuda_tensor`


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
