"""The embedded engine's steps for a weight update. Each runs in its thread, between two steps of the model."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from rollyard.checkpoint import delta
from rollyard.checkpoint.folder import read_folder
from rollyard.checkpoint.schema import ModelSchema
from rollyard.checkpoint.validation import check, checked
from rollyard.engines.base import Output
from rollyard.engines.control import Bucket, Receiver, ReceiverTraits
from rollyard.engines.embedded.vision import VisionEncoder
from rollyard.engines.embedded.worker import EngineThread
from rollyard.errors import Failed, InputError, Refused, RollyardError, describe


class EmbeddedControl(Receiver):
    def __init__(self, model: Any, worker: EngineThread, sight: VisionEncoder | None) -> None:
        self._model, self._worker, self._sight, self._device = model, worker, sight, model.device
        self._places: dict[str, torch.Tensor] = {}

    @functools.cached_property
    def _skeleton(self) -> ModelSchema:
        return ModelSchema(self._model.config, self._model.name_or_path, type(self._model))

    async def label(self) -> str:
        return self._worker.label

    async def traits(self) -> ReceiverTraits:
        return ReceiverTraits(protocol="embedded", dtype=str(self._model.dtype), applies_changes=True)

    def can_freeze(self, out: Output) -> bool:
        return True

    async def pause(self, flush: bool) -> None:
        await self._do(lambda: self._worker.pause(flush))

    async def resume(self) -> None:
        await self._do(self._worker.resume)

    async def load(self, folder: str, label: str) -> None:
        def load() -> None:
            try:
                check(parts := read_folder(folder), self._skeleton)
            except InputError as error:
                raise Refused(f"refused the weights: {error}") from error
            places = self._skeleton.views(self._model)
            for name, tensor in checked(parts, self._skeleton):
                places[name].copy_(tensor)

        await self._do(load)
        await self.end(label)

    async def load_changes(self, file: str, label: str) -> None:
        await self._do(lambda: delta.apply(file, self._skeleton.views(self._model)))
        await self.end(label)

    async def begin(self, broadcast: bool) -> None:
        self._places = await self._do(lambda: self._skeleton.views(self._model))

    async def receive(self, bucket: Bucket) -> None:
        def receive() -> None:
            for name, tensor in bucket.handles:
                self._places[name].copy_(tensor)
            if self._device.type == "cuda":  # the trainer may change its tensors once this returns
                torch.cuda.synchronize(self._device)

        await self._do(receive)

    async def end(self, label: str) -> None:
        self._places = {}
        self._worker.label = label
        if self._sight:
            self._sight.forget()

    async def sleep(self, discard: bool) -> None:
        """The weights go to the host's memory even with `discard`, as not every buffer is in a checkpoint."""

        def sleep() -> None:
            self._worker.pause(flush=True)
            self._worker.free_cache()
            if self._sight:
                self._sight.forget()
            if self._device.type == "cuda":
                self._model.to("cpu")
                torch.cuda.empty_cache()

        await self._do(sleep)

    async def wake(self, weights_only: bool) -> None:
        if not weights_only:
            await self._do(lambda: self._model.to(self._device))

    async def _do(self, work: Callable[[], Any]) -> Any:
        done: Future[Any] = Future()
        self._worker.inbox.put((work, done))
        try:
            return await asyncio.wrap_future(done)
        except RollyardError:
            raise
        except Exception as error:
            raise Failed(f"failed with {describe(error)}") from error
