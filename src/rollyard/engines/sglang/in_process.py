"""SGLang's engine in this process. It keeps its scheduler in child processes of its own."""

import asyncio
import atexit
import contextlib
from typing import Any

import msgspec

from rollyard.engines.base import Engine, Info, Output, Request
from rollyard.engines.sglang.control import SglangCalls
from rollyard.engines.sglang.wire import Chunk, SglangCodec
from rollyard.errors import Failed, Refused, RollyardError, SetupError, describe, require
from rollyard.types import Load


class SglangEngine(Engine):
    """The options are those of `sglang.Engine`."""

    def __init__(self, model: str, *, seeds: bool | None = None, **options: Any) -> None:
        super().__init__("sglang")
        self._options = {"model_path": model, "incremental_streaming_output": True, **options}
        self._seeds = seeds
        self._engine: Any = None
        self._dialect = SglangCodec(self.name, {}, {}, seeds)
        self._open: set[str] = set()

    async def start(self) -> Info:
        if self._engine is None:
            sglang = require("sglang", "The sglang back end")
            try:
                # Off the main thread, SGLang leaves the caller's signal handlers alone.
                self._engine = await asyncio.to_thread(sglang.Engine, **self._options)
            except Exception as error:
                raise SetupError(f"SGLang did not start: {describe(error)}") from error
            atexit.unregister(self._engine.shutdown)
        manager = self._engine.tokenizer_manager
        server = manager.server_args.resolved_dict() | self._engine._scheduler_init_result.scheduler_infos[0]
        server["version"] = require("sglang", "The sglang back end").__version__
        self._dialect = SglangCodec(self.name, server, self._engine.get_model_info(), self._seeds)
        if self.control is None:
            self.control = calls = SglangCalls(manager)
            calls.server = server
        self._dialect.vocabulary = manager.model_config.vocab_size
        self._dialect.experts_per_token = getattr(manager.model_config.hf_text_config, "num_experts_per_tok", None)
        return self._dialect.info()

    async def generate(self, request: Request, out: Output) -> None:
        from sglang.srt.managers.io_struct import GenerateReqInput

        call = GenerateReqInput(input_ids=request.marked_ids, **self._dialect.body(request))
        self._open.add(request.id)
        try:
            async with contextlib.aclosing(self._engine.tokenizer_manager.generate_request(call, None)) as events:
                async for event in events:
                    self._dialect.read(msgspec.convert(event, Chunk), request, out)
        except RollyardError:
            raise
        except ValueError as error:
            raise Refused(f"refused the request: {error}") from error
        except Exception as error:
            raise Failed(f"failed with {describe(error)}") from error
        finally:
            if not out.finish:
                await self.abort(request.id)
            self._open.discard(request.id)

    async def abort(self, request_id: str) -> None:
        if request_id in self._open and self._engine:
            self._engine.tokenizer_manager.abort_request(request_id)

    async def load(self) -> Load:
        return Load(running=len(self._open), paused=bool(self._engine.tokenizer_manager.is_pause))

    async def close(self) -> None:
        """SGLang's own shutdown kills every child of this process, a trainer's data loaders too."""
        if engine := self._engine:
            from sglang.srt.utils import kill_process_tree

            self._engine, manager = None, engine.tokenizer_manager
            if manager._subprocess_watchdog:
                manager._subprocess_watchdog.stop()
            for task in manager.asyncio_tasks:
                task.cancel()
            for pid in engine.get_all_child_pids():
                await asyncio.to_thread(kill_process_tree, pid)
