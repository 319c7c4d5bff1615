"""This executor runs vLLM's workers in a trainer's Ray actors. Only vLLM imports it, by its dotted name."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from vllm.platforms import current_platform
from vllm.v1.executor.abstract import Executor

from rollyard.cluster import colocated
from rollyard.cluster.ray_launcher import executor_workers


class ActorExecutor(Executor):  # type: ignore[misc]
    def _init_executor(self) -> None:
        self._actors, total_actors = executor_workers()
        self._pending: Any = None  # the scheduler output that `sample_tokens` will run
        address = ray.get(self._actors[0].__ray_call__.remote(colocated.rendezvous_address))
        env = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
        refs = [
            actor.__ray_call__.remote(colocated.init_worker, rank, self.vllm_config, env, address, total_actors)
            for rank, actor in enumerate(self._actors)
        ]
        ray.get(refs)
        current_platform.update_block_size_for_backend(self.vllm_config)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        refs = self._on_each_actor(colocated.call_worker, method, args, kwargs or {})
        if not non_block:
            return ray.get(refs, timeout=timeout)
        future: Future[Any] = Future()

        def wait() -> None:
            try:
                future.set_result(ray.get(refs, timeout=timeout))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=wait, daemon=True).start()
        return future

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        """Defer a step that samples until `sample_tokens`, so that it takes one remote call and not two."""
        if not scheduler_output.total_num_scheduled_tokens:
            return self._step(scheduler_output, None, non_block)
        self._pending = scheduler_output
        return _as_result(None, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        pending, self._pending = self._pending, None
        return _as_result(None, non_block) if pending is None else self._step(pending, grammar_output, non_block)

    def check_health(self) -> None:
        self.collective_rpc("check_health")

    def shutdown(self) -> None:
        """Shut the workers down. The actors belong to the trainer, and keep running."""
        if ray.is_initialized():
            refs = self._on_each_actor(colocated.shutdown_worker)
            ray.wait(refs, num_returns=len(refs), timeout=5)

    def _step(self, scheduler_output: Any, grammar_output: Any, non_block: bool) -> Any:
        """Run a step, and wait for every rank. Without async scheduling, the engine has nothing else to do."""
        outputs = ray.get(self._on_each_actor(colocated.execute_step, scheduler_output, grammar_output))
        return _as_result(outputs[0], non_block)

    def _on_each_actor(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return [actor.__ray_call__.remote(function, *args) for actor in self._actors]


def _as_result(value: Any, non_block: bool) -> Any:
    if not non_block:
        return value
    future: Future[Any] = Future()
    future.set_result(value)
    return future
