"""Subclasses of verl's agent-loop manager and worker, which send every request through one scheduler actor."""

import copy
import functools
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ, AgentLoopWorkerTQ
from verl.utils.tracking import Tracking
from verl.workers.rollout.replica import TokenOutput

from rollyard.errors import InputError, SetupError, log
from rollyard.integrations.verl.balancer import BalancerProxy, VerlSettings
from rollyard.integrations.verl.scheduler import SchedulerActor
from rollyard.schedule.choice import choose

OPTIONS = "actor_rollout_ref.rollout.custom.rollyard"


class AgentLoopWorker(AgentLoopWorkerTQ.__ray_actor_class__):  # type: ignore[misc]
    def __init__(self, config: Any, llm_client: Any, *args: Any, **kwargs: Any) -> None:
        scheduler, settings = llm_client.rollyard
        self._balancer = llm_client._load_balancer = BalancerProxy(scheduler, settings, TokenOutput)
        super().__init__(config, llm_client, *args, **kwargs)

    async def _run_agent_loop(self, *args: Any, **row: Any) -> Any:
        with self._balancer.episode(str(row["uid"]), single=row["agent_name"] == "single_turn_agent"):
            return await super()._run_agent_loop(*args, **row)

    async def _agent_loop_postprocess(self, *args: Any, **row: Any) -> Any:
        self._balancer.end_episode(complete=True)  # before its reward, which may take long
        return await super()._agent_loop_postprocess(*args, **row)


class AgentLoopManager(AgentLoopManagerTQ):  # type: ignore[misc]
    def __init__(self, config: Any, llm_client: Any, *args: Any, **kwargs: Any) -> None:
        settings, llm_client = _read_settings(config), copy.copy(llm_client)
        this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(SchedulerActor).options(
            num_cpus=0, max_concurrency=1_000_000, scheduling_strategy=this_node
        )
        self._scheduler = actor.remote(llm_client._load_balancer, settings)
        self._started = self._scheduler.start.remote()
        llm_client.rollyard = self._scheduler, settings
        super().__init__(config, llm_client, *args, **kwargs)
        self.agent_loop_workers_class = ray.remote(AgentLoopWorker)
        _add_to_logs(self._scheduler)

    async def _init_agent_loop_workers(self) -> None:
        await super()._init_agent_loop_workers()
        await self._started

    def generate_sequences(self, prompts: Any) -> None:
        """Tell the scheduler how many samples are coming, because the workers submit them one by one."""
        rollout = self.rollout_config
        validates = "validate" in prompts and bool(prompts["validate"])
        ray.get(self._scheduler.expect.remote(len(prompts) * (rollout.val_kwargs.n if validates else rollout.n)))
        super().generate_sequences(prompts)


def _read_settings(config: Any) -> VerlSettings:
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    options = dict((rollout.get("custom") or {}).get("rollyard") or {})
    scheduler = str(options.pop("scheduler", "rollyard"))
    if options:
        raise InputError(f"{OPTIONS} has only the key scheduler, not {', '.join(options)}")
    for is_set, what in [
        (not config.trainer.use_v1, "trainer.use_v1=False: its legacy trainer takes another kind of manager"),
        (rollout.get("full_determinism"), "rollout.full_determinism: that needs verl's own routing"),
        (rollout.get("router_config_path"), "rollout.router_config_path: rollyard takes the router's place"),
    ]:
        if is_set:
            raise SetupError(f"rollyard cannot run under verl with {what}")
    relay_defaults = None
    _, llmd = choose(scheduler)
    if llmd and llmd.mode == "serving":
        lora = model.get("lora") or {}
        adapter = (model.get("lora_rank") or lora.get("rank")) and not lora.get("merge")
        if (
            config.trainer.v1.trainer_mode != "sync"
            or adapter
            or rollout.get("enable_rollout_routing_replay")
            or rollout.disaggregation.enabled
        ):
            raise SetupError(
                "llmd-serving goes past verl's own servers, so it cannot serve asynchronous trainers, unmerged LoRA, "
                "routing replay or verl's disaggregation: use llmd-picker"
            )
        relay_defaults = {"ignore_eos": bool(rollout.get("ignore_eos"))}
    kind = "sglang" if "sglang" in rollout.name else "vllm"
    return VerlSettings(
        scheduler=scheduler,
        kind=kind,
        model=str(model.path),
        prompt_length=rollout.prompt_length,
        response_length=rollout.response_length,
        relay_defaults=relay_defaults,
    )


def _add_to_logs(scheduler: Any) -> None:
    """Patch verl's logger to fetch our metrics at each step, as a manager has no other way to add any."""
    original_log = getattr(Tracking.log, "__wrapped__", Tracking.log)

    @functools.wraps(original_log)
    def log_with_metrics(self: Any, data: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        try:
            metrics = ray.get(scheduler.take_metrics.remote(), timeout=10)
        except ray.exceptions.RayError as error:
            log.warning("rollyard's figures are missing from this step: %s", error)
            metrics = {}
        ours = {f"rollyard/{name}": value for name, value in metrics.items()}
        return original_log(self, data | ours, *args, **kwargs)

    Tracking.log = log_with_metrics
