"""verl's own agent-loop workers on modelled replicas, with its routing and with ours.

Usage: .peers/verl/bin/python benchmarks/verl_routing.py [scotus_xl] [agents]

If LENGTHS names a folder, NAME.json there replaces a workload's lengths. It has for each prompt its tokens and its
samples, and for each turn of those the tokens generated, the tokens given and the pause.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent / "tests"), str(HERE.parent / "tests/peers")]

from isolated import run_isolated  # noqa: E402
from modelled import H200, Paced  # noqa: E402
from rollyard.bench.workload import (  # noqa: E402
    SHAPES,
    Step,
    Task,
    Workload,
)

# Prompts, replicas, and modelled seconds for a real one. verl's tokenizing on two cores would otherwise set the pace.
CASES = {"scotus_xl": (256, 8, 0.5), "agents": (32, 4, 4.0)}
FIRST = 0x4E00  # the tokenizer has a token for each of 512 characters from this one on
FILLER = 500


def workload(name):
    if not (folder := os.environ.get("LENGTHS")):
        return SHAPES[name].workload(name, 0, CASES[name][0])
    prompts = json.loads(Path(folder, f"{name}.json").read_text())
    tasks = [Task(size, [[Step(*turn) for turn in turns] for turns in samples]) for size, samples in prompts]
    return Workload(name, tasks, SHAPES[name].max_tokens)


class Server:
    """A prompt names its group in every token, and a response its sample."""

    def __init__(self, name, folder):
        self._tasks, self._folder, self._paced = workload(name).tasks, folder, Paced(H200, CASES[name][2])
        cache = SimpleNamespace(num_gpu_blocks=H200.kv_tokens // 16, block_size=16)
        self.engine = SimpleNamespace(vllm_config=SimpleNamespace(cache_config=cache))
        self._ended = 0.0

    async def generate(self, prompt_ids, sampling_params, **_):
        task = self._tasks[group := prompt_ids[0]]
        if (sample := sampling_params.get("sample")) is None:  # verl's single-turn loop does not say, so count them
            with open(Path(self._folder, str(group)), "ab", buffering=0) as counter:
                counter.write(b".")
                sample = counter.tell() - 1
        want = sampling_params.get("max_tokens") or task.samples[sample][0].generated
        cached = await self._paced.run(group, task.prompt_tokens, sample, len(prompt_ids) - task.prompt_tokens, want)
        self._ended = time.time()
        facts = {"log_probs": None, "routed_experts": None, "num_preempted": None, "stop_reason": "completed"}
        return SimpleNamespace(
            token_ids=[FILLER] * want, **facts, extra_fields={"global_steps": 0, "num_cached_tokens": cached}
        )

    async def stats(self):
        return self._ended, self._paced.replica.hit, self._paced.replica.asked


class Replay:
    """An agent loop with the workload's turns, tool output and pauses."""

    def __init__(self, server_manager, **_):
        self._client = server_manager

    async def run(self, sampling_params, uid, session_id, index, steps, prompt_tokens, **_):
        from verl.experimental.agent_loop import AgentLoopOutput

        context, mask = [int(index)] * prompt_tokens, []
        for generated, given, pause_s, _kept in json.loads(steps)[session_id]:
            await asyncio.sleep(pause_s / CASES["agents"][2])
            context += [FILLER + 1] * given
            params = sampling_params | {"max_tokens": generated, "sample": session_id}
            output = await self._client.generate(f"{uid}-{session_id}", prompt_ids=context, sampling_params=params)
            context, mask = context + output.token_ids, mask + [0] * given + [1] * generated
        ids = {"prompt_ids": context[:prompt_tokens], "response_ids": context[prompt_tokens:]}
        return AgentLoopOutput(**ids, response_mask=mask, metrics={}, extra_fields=output.extra_fields)


def save_model(folder):
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({chr(FIRST + token): token for token in range(512)}, []))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    ends = dict.fromkeys(("eos_token", "pad_token"), chr(FIRST + 511))
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends).save_pretrained(folder)
    LlamaConfig(vocab_size=512, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    Path(folder, "agents.yaml").write_text("- {name: replay, _target_: verl_routing.Replay}")


def measure(config, manager_class, name):
    import ray
    import transfer_queue as tq
    from verl.utils.tensordict_utils import get_tensordict
    from verl.workers.rollout.llm_server import LLMServerClient
    from verl.workers.rollout.router import get_router_handle

    tasks, (_, replicas, speed) = workload(name).tasks, CASES[name]
    columns = {
        "uid": [f"{manager_class.__name__}-{name}-{row}" for row in range(len(tasks))],
        "index": list(range(len(tasks))),
        "raw_prompt": [
            [{"role": "user", "content": chr(FIRST + row) * t.prompt_tokens}] for row, t in enumerate(tasks)
        ],
        "agent_name": ["replay" if name == "agents" else "single_turn_agent"] * len(tasks),
    }
    if name == "agents":
        columns |= {"steps": [json.dumps(t.samples) for t in tasks], "prompt_tokens": [t.prompt_tokens for t in tasks]}
    with tempfile.TemporaryDirectory() as folder:
        actor = ray.remote(Server).options(num_cpus=0, max_concurrency=10_000)
        servers = {f"127.0.0.1:{index + 1}": actor.remote(name, folder) for index in range(replicas)}
        manager = manager_class.create(config=config, llm_client=LLMServerClient(config, get_router_handle(servers)))
        ray.get([each.__ray_ready__.remote() for each in (*servers.values(), *manager.agent_loop_workers)])
        began, states = time.time(), []
        manager.generate_sequences(get_tensordict(columns, {"global_steps": 0}))
        while states.count("finished") < len(tasks):
            time.sleep(1)
            tags = tq.kv_list("train").get("train", {})
            states = [tags.get(uid, {}).get("status") for uid in columns["uid"]]
            assert "failure" not in states
        ends, hits, asked = zip(*ray.get([server.figures.remote() for server in servers.values()]), strict=True)
        tq.kv_clear(keys=list(tags), partition_id="train")
        for each in (*servers.values(), *manager.agent_loop_workers):
            ray.kill(each)
    return (max(ends) - began) * speed, sum(hits) / sum(asked)


def main(names):
    import hydra
    import ray
    import transfer_queue as tq
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ

    from rollyard.integrations.verl import AgentLoopManager

    ray.init(num_cpus=8, include_dashboard=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        hydra.initialize_config_module("verl.trainer.config", version_base=None),
    ):
        save_model(folder)
        for name in names:
            settings = f"""data.max_prompt_length=32768 data.max_response_length={workload(name).max_tokens}
                transfer_queue.enable=True transfer_queue.backend.SimpleStorage.num_data_storage_units=1
                @.model.path={folder} @.rollout.name=vllm @.rollout.n=8 @.rollout.agent.num_workers=2
                @.rollout.agent.agent_loop_config_path={folder}/agents.yaml"""
            config = hydra.compose("ppo_trainer", settings.replace("@", "actor_rollout_ref").split())
            tq.init(config.transfer_queue)
            (native_s, native_hits), (ours_s, hits) = (
                measure(config, kind, name) for kind in (AgentLoopManagerTQ, AgentLoopManager)
            )
            print(f"{name}, modelled: verl's routing {native_s:.1f} s with {native_hits:.0%} cache hits, ", end="")
            print(f"rollyard {ours_s:.1f} s with {hits:.0%}, ratio {ours_s / native_s:.3f}")


if __name__ == "__main__":
    if os.environ.get("WITHIN_WALLS"):
        main(sys.argv[1:] or CASES)
    else:
        sys.exit(run_isolated(__file__, *sys.argv[1:], env={"WITHIN_WALLS": "1"}, paths=[HERE]).returncode)
