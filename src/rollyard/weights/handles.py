"""Tensors as each engine takes them from a trainer on its own machine. On a GPU they are handles, and not copied."""

import base64
import io
import pickle
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from rollyard.checkpoint.parts import Named
from rollyard.errors import InputError

DEVICE_ARGUMENT = 6  # of torch's `rebuild_cuda_tensor`


def check_handles(protocol: str | None, name: str, device: torch.device) -> None:
    if protocol is None or (protocol == "vllm" and device.type != "cuda"):
        raise InputError(f"{name} takes no handles of tensors on {device}: use the transport 'folder'")


def handles(protocol: str | None, bucket: list[Named]) -> Any:
    """The bucket must be kept until the engine has answered, and is given tensors of their own storage for that."""
    if protocol == "embedded":
        return bucket  # itself, so that emptying it frees the tensors, whoever still has the message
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
        _ForSglang(data).dump(bucket)
    return base64.b64encode(data.getbuffer()).decode()


def _uuid(tensor: torch.Tensor) -> str:
    return str(torch.cuda.get_device_properties(tensor.device).uuid)


class _ForSglang(pickle.Pickler):
    """It names a GPU by its UUID, since another process may number the GPUs differently."""

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return NotImplemented
        rebuild, arguments = reduce_tensor(value)
        return rebuild, (*arguments[:DEVICE_ARGUMENT], _uuid(value), *arguments[DEVICE_ARGUMENT + 1 :])
