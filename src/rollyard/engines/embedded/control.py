"""Weight updates of the embedded engine."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from rollyard.checkpoint import delta
from rollyard.checkpoint.folder import read_folder
from rollyard.checkpoint.schema import ModelSchema
from rollyard.checkpoint.validation import validate, validated_tensors
from rollyard.engines.base import Output
from rollyard.engines.control import Bucket, Receiver, ReceiverTraits
from rollyard.engines.embedded.vision import VisionEncoder
from rollyard.engines.embedded.worker import EngineThread
from rollyard.engines.wire import engine_errors
from rollyard.errors import InputError, Refused


class EmbeddedControl(Receiver):
    """Copies tensors into the live model, in the engine thread and between two of its steps."""

    def __init__(self, model: Any, worker: EngineThread, vision: VisionEncoder | None) -> None:
        self._model, self._worker, self._vision = model, worker, vision
        self._device = model.device  # where it returns after a sleep
        self._views: dict[str, torch.Tensor] = {}

    @functools.cached_property
    def _schema(self) -> ModelSchema:
        return ModelSchema(self._model.config, self._model.name_or_path, type(self._model))

    async def label(self) -> str:
        return self._worker.label

    async def traits(self) -> ReceiverTraits:
        return ReceiverTraits(protocol="embedded", dtype=str(self._model.dtype), applies_changes=True)

    def can_freeze(self, out: Output) -> bool:
        return True

    async def pause(self, flush: bool) -> None:
        await self._in_engine_thread(lambda: self._worker.pause(flush))

    async def resume(self) -> None:
        await self._in_engine_thread(self._worker.resume)

    async def load(self, folder: str, label: str) -> None:
        def load() -> None:
            try:
                validate(source := read_folder(folder), self._schema)
            except InputError as error:
                raise Refused(f"refused the weights: {error}") from error
            views = self._schema.views(self._model)
            for name, tensor in validated_tensors(source, self._schema):
                views[name].copy_(tensor)

        await self._in_engine_thread(load)
        await self.end(label)

    async def load_changes(self, file: str, label: str) -> None:
        await self._in_engine_thread(lambda: delta.apply(file, self._schema.views(self._model)))
        await self.end(label)

    async def begin(self, broadcast: bool) -> None:
        self._views = await self._in_engine_thread(lambda: self._schema.views(self._model))

    async def receive(self, bucket: Bucket) -> None:
        def receive() -> None:
            for name, tensor in bucket.handles:
                self._views[name].copy_(tensor)
            if self._device.type == "cuda":  # the trainer may change its tensors once this returns
                torch.cuda.synchronize(self._device)

        await self._in_engine_thread(receive)

    async def end(self, label: str) -> None:
        self._views = {}
        self._worker.label = label
        if self._vision:
            self._vision.clear_cache()

    async def sleep(self, discard: bool) -> None:
        """Move the weights to host memory, even with `discard`, as a checkpoint does not have every buffer."""

        def sleep() -> None:
            self._worker.pause(flush=True, free_memory=True)
            if self._vision:
                self._vision.clear_cache()
            if self._device.type == "cuda":
                self._model.to("cpu")
                torch.cuda.empty_cache()

        await self._in_engine_thread(sleep)

    async def wake(self, weights_only: bool) -> None:
        if not weights_only:
            await self._in_engine_thread(lambda: self._model.to(self._device))

    async def _in_engine_thread(self, function: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()
        self._worker.inbox.put((function, future))
        with engine_errors():
            return await asyncio.wrap_future(future)
