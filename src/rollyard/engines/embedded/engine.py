"""The embedded engine as the event loop sees it."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch
import transformers

from rollyard.chat.tokenizer import load_tokenizer
from rollyard.checkpoint.schema import has_vision
from rollyard.engines.base import Engine, Info, Output, Request
from rollyard.engines.embedded.control import EmbeddedControl
from rollyard.engines.embedded.model import choose_runner, load_model
from rollyard.engines.embedded.sequence import Sequence
from rollyard.engines.embedded.vision import VisionEncoder
from rollyard.engines.embedded.worker import FIRST_LABEL, Drawn, EngineThread
from rollyard.errors import Failed, Refused, SetupError
from rollyard.types import Load


class EmbeddedEngine(Engine):
    def __init__(
        self,
        model: str,
        *,
        dtype: str | None = None,
        device: str | None = None,
        kv_tokens: int | None = None,
        max_sequences: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__("local")
        self._name, self._dtype, self._device, self._trust = model, dtype, device, trust_remote_code
        self._kv_tokens, self._max_sequences = kv_tokens, max_sequences
        self._tokenizer: Any = None
        self._vocabulary = self._beats = 0
        self._info = Info(kind="embedded")
        self._worker: EngineThread | None = None
        self._thread: threading.Thread | None = None
        self._arrivals: list[Sequence] = []
        self._open: dict[str, tuple[Sequence, Output, asyncio.Future[str | None]]] = {}

    async def start(self) -> Info:
        if self._worker is None:
            loaded: Future[EngineThread] = Future()
            arguments = (asyncio.get_running_loop(), loaded)
            self._thread = threading.Thread(target=self._serve, args=arguments, name="rollyard-engine", daemon=True)
            self._thread.start()
            self._worker = await asyncio.wrap_future(loaded)
        self._info.weights = self._worker.label
        return self._info

    def _serve(self, loop: asyncio.AbstractEventLoop, loaded: Future[EngineThread]) -> None:
        """One thread loads and runs. Each that uses torch gets a team of OpenMP threads, and with more of those than
        cores they sleep between operations, which costs a third of the speed."""
        with contextlib.suppress(InvalidStateError):  # nobody waits any longer
            try:
                worker = self._load(loop)
            except Exception as error:
                loaded.set_exception(error)
            else:
                loaded.set_result(worker)
                worker.run()

    def _load(self, loop: asyncio.AbstractEventLoop) -> EngineThread:
        model = load_model(self._name, self._dtype, self._device, self._trust)
        sight = VisionEncoder(model, self._name, self._trust) if has_vision(model.config) else None
        with torch.inference_mode():
            runner = choose_runner(model, self._kv_tokens, self._max_sequences, sight)
        with contextlib.suppress(SetupError):  # token ids need none
            self._tokenizer = load_tokenizer(self._name, trust_remote_code=self._trust)
        config, eos = model.config.get_text_config(), set()
        for holder in (model.generation_config, self._tokenizer):
            ids = getattr(holder, "eos_token_id", None)
            eos |= {ids} if isinstance(ids, int) else set(ids or ())
        self._vocabulary = model.get_input_embeddings().num_embeddings
        limits = (getattr(config, "max_position_embeddings", None), runner.kv_tokens)
        self._info = Info(
            kind="embedded",
            version=f"transformers {transformers.__version__}, {model.dtype} on {model.device}",
            models=(self._name,),
            context_tokens=min((limit for limit in limits if limit and limit > 0), default=None),
            kv_tokens=runner.kv_tokens,
            weights=FIRST_LABEL,
            experts_remedy="the model has no experts, or none whose routing the embedded engine can read",
            takes_images=sight is not None,
        )

        def report(drawn: list[Drawn]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver, drawn)

        worker = EngineThread(runner, self._tokenizer, eos, report)
        self.control = EmbeddedControl(model, worker, sight)
        return worker

    async def generate(self, request: Request, out: Output) -> None:
        sequence, context = Sequence.of(request), self._info.context_tokens
        if not sequence.tokens or max(sequence.tokens) >= self._vocabulary:
            raise Refused(f"has a vocabulary of {self._vocabulary} tokens, and the context is empty or holds other ids")
        if context and len(sequence.tokens) + request.max_tokens > context:
            raise Refused(f"has a context of {context} tokens, too few for {len(sequence.tokens)} and the answer")
        if request.sampling.stop and self._tokenizer is None:
            raise Refused("has no tokenizer, which stop strings need")
        loop = asyncio.get_running_loop()
        done: asyncio.Future[str | None] = loop.create_future()
        self._open[request.id] = sequence, out, done
        if not self._arrivals:
            loop.call_soon(self._hand_over)  # a group arrives as one, so that its first step already shares
        self._arrivals.append(sequence)
        try:
            if error := await done:
                raise Failed(error)
        finally:
            sequence.dropped = True
            del self._open[request.id]

    def _hand_over(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        if self._worker:
            self._worker.inbox.put(arrivals)

    def _deliver(self, batch: list[Drawn]) -> None:
        for drawn in batch:
            if drawn.sequence.dropped:
                continue
            _, out, done = self._open[drawn.sequence.request.id]
            if done.done():
                continue
            if not drawn.error:
                if not (out.versions and out.versions[-1][1] == drawn.label):
                    out.versions = [*out.versions, (len(out.tokens), drawn.label)]
                out.add([drawn.token], [drawn.logprob])
                out.cached_tokens, out.finish, out.routed_experts = (
                    drawn.sequence.cached,
                    drawn.finish,
                    drawn.routed_experts,
                )
            if drawn.error or drawn.finish:
                done.set_result(drawn.error)

    async def abort(self, request_id: str) -> None:
        if request_id in self._open:
            _, out, done = self._open[request_id]
            if not done.done():
                out.finish = "abort"
                done.set_result(None)

    async def load(self) -> Load:
        if self._worker is None:
            return Load()
        running, waiting, kv_used = self._worker.counts
        # One step of a large model on a CPU can take minutes. That is no stall, so a living thread counts as work.
        self._beats += bool(self._thread and self._thread.is_alive())
        return Load(running=running, waiting=waiting, kv_used=kv_used, tokens=self._beats)

    async def close(self) -> None:
        for request_id in list(self._open):
            await self.abort(request_id)
        if self._worker and self._thread:
            self._worker.inbox.put(None)
            await asyncio.to_thread(self._thread.join)
        self._worker = self._thread = self.control = None
