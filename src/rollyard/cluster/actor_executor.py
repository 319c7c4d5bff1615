"""A vLLM executor whose workers live in a trainer's Ray actors, and share their GPUs. Only vLLM imports this."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from vllm.platforms import current_platform
from vllm.v1.executor.abstract import Executor

from rollyard.cluster import colocated
from rollyard.cluster.ray_launcher import given_workers


class ActorExecutor(Executor):  # type: ignore[misc]
    def _init_executor(self) -> None:
        self._actors, total = given_workers()
        self._pending: Any = None
        meeting = ray.get(self._actors[0].__ray_call__.remote(colocated.meeting))
        env = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
        settings = self.vllm_config, env, meeting, total
        ray.get(
            [actor.__ray_call__.remote(colocated.move_in, rank, *settings) for rank, actor in enumerate(self._actors)]
        )
        current_platform.update_block_size_for_backend(self.vllm_config)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        calls = [actor.__ray_call__.remote(colocated.call, method, args, kwargs or {}) for actor in self._actors]
        if not non_block:
            return ray.get(calls, timeout=timeout)
        done: Future[Any] = Future()

        def wait() -> None:
            try:
                done.set_result(ray.get(calls, timeout=timeout))
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=wait, daemon=True).start()
        return done

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        """A step that samples waits for `sample_tokens`, so that it takes one remote call and not two."""
        if not scheduler_output.total_num_scheduled_tokens:
            return self._step(scheduler_output, None, non_block)
        self._pending = scheduler_output
        return _ready(None, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        pending, self._pending = self._pending, None
        return _ready(None, non_block) if pending is None else self._step(pending, grammar_output, non_block)

    def check_health(self) -> None:
        self.collective_rpc("check_health")

    def shutdown(self) -> None:
        """The actors are the trainer's, and live on."""
        if ray.is_initialized():
            calls = [actor.__ray_call__.remote(colocated.move_out) for actor in self._actors]
            ray.wait(calls, num_returns=len(calls), timeout=5)

    def _step(self, scheduled: Any, grammar: Any, non_block: bool) -> Any:
        """Without overlapped scheduling the engine has nothing else to do, so it waits here, for every rank."""
        return _ready(
            ray.get([a.__ray_call__.remote(colocated.step, scheduled, grammar) for a in self._actors])[0], non_block
        )


def _ready(value: Any, non_block: bool) -> Any:
    if not non_block:
        return value
    done: Future[Any] = Future()
    done.set_result(value)
    return done
