"""The command `rollyard bench`, which compares policies, clients or vLLM's executors."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from rollyard.cli import options
from rollyard.errors import InputError


def bench(
    workload: Annotated[
        str,
        typer.Argument(
            help="gsm8k, hotpotqa, musique, quality, arxiv, scotus_xl, geo3k, searchr1, reasoning, agents, "
            "an output file or an agentic trace to replay; `client` for the client's own cost, or `executors` for "
            "vLLM's, on GSM8K."
        ),
    ],
    engines: options.Engines = None,
    engine_option: options.EngineOptions = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Only this one: rollyard, round-robin, least-in-flight, prefix-hash or whole-groups."
        ),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Simulated replicas: 8, or as many as were recorded.")
    ] = None,
    model: options.SimulatedModel = None,
    gpu: options.Gpu = None,
    tp: options.TensorParallel = 1,
    memory_share: options.MemoryShare = 0.6,
    prompts: options.Prompts = None,
    n: options.Samples = 8,
    seed: Annotated[int, typer.Option(help="The seed for a named workload's lengths.")] = 0,
    max_context: options.MaxContext = None,
    max_pause: options.MaxPause = None,
    ray: Annotated[str, typer.Option(metavar="ADDRESS", help="For `executors`: the Ray cluster.")] = "auto",
    rows: Annotated[str | None, typer.Option(metavar="FILE", help="For `executors`: other prompts.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="For `executors`: each sample's budget.")] = 1024,
    json: options.Json = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the figures, as .png, .svg or .pdf.")] = None,
) -> None:
    """Compare scheduling policies on one batch: simulated (Qwen3-4B on H200s unless told), or on real engines."""
    options.check_writable(json, plot)
    if workload == "client":
        from rollyard.bench.client import compare_clients

        return options.write_json(json, compare_clients(prompts or 1024))
    if workload == "executors":
        if not model or engines:
            raise InputError("bench executors launches vLLM itself: pass --model, and no --engine")
        from rollyard.bench.executors import ExecutorBenchmark, compare_executors
        from rollyard.types import Sampling

        benchmark = ExecutorBenchmark(
            model=model,
            rows=rows,
            prompts=prompts or 128,
            n=n,
            sampling=Sampling(max_tokens=max_tokens),
            replicas=replicas or 1,
            tp=tp,
            ray=ray,
            options=options.engine_options(engine_option),
        )
        return options.write_json(json, uvloop.run(compare_executors(benchmark)))
    from rollyard.bench import present
    from rollyard.bench.hardware import hardware_for
    from rollyard.bench.live import run_live
    from rollyard.bench.simulation import Simulation
    from rollyard.bench.sources import load_workload
    from rollyard.schedule.choice import POLICIES

    names = [name.lower().replace("_", "-") for name in policy or POLICIES]
    if unknown := set(names) - set(POLICIES):
        raise InputError(f"there is no policy {min(unknown)!r}; there are {', '.join(POLICIES)}")
    if engines and (replicas or model or gpu):
        raise InputError("--replicas, --model and --gpu describe a simulated pool, and --engine a real one: choose")
    if plot:
        present.check_plot(plot)
    batch, recorded = load_workload(workload, prompts, n, seed, max_context, max_pause)
    if engines:
        pool = f"{len(engines)} engines, measured"
        settings = options.engine_options(engine_option)
        results = {name: uvloop.run(run_live(batch, engines, POLICIES[name](), settings)) for name in names}
    else:
        if recorded and not (model or gpu):
            replicas = replicas or len(recorded.pool)
            hardware, source = recorded.calibrate(), "the recorded kind"
        else:
            model, gpu, replicas = model or "Qwen3-4B", gpu or "H200", replicas or 8
            hardware, source = hardware_for(model, gpu, tp, memory_share), f"{model} on {gpu}"
        pool = f"{replicas} replicas of {source}, modelled"
        results = {name: Simulation([hardware] * replicas, POLICIES[name]()).run(batch) for name in names}
    title = f"{batch}, {pool}"
    print(f"{title}\n{present.policy_table(results)}")
    figures = {name: dataclasses.asdict(result) for name, result in results.items()}
    options.write_json(json, {"workload": batch.name, "pool": pool, "modelled": not engines, "policies": figures})
    if plot:
        present.plot(plot, title, results)
    return None
