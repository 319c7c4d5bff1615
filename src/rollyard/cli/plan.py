"""The command `rollyard plan`, which predicts a batch's time on pools of several sizes."""

from pathlib import Path
from typing import Annotated

import typer

from rollyard.cli import options
from rollyard.errors import InputError


def plan(
    workload: Annotated[
        str, typer.Argument(help="An earlier run's output, or a workload that `bench` knows.")
    ] = "gsm8k",
    replicas: Annotated[
        list[str] | None, typer.Option(metavar="N,N...", help="The pool sizes to try; 4,8,16 unless given.")
    ] = None,
    like: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="An earlier run that shows the replicas' speed, if not the workload."),
    ] = None,
    model: options.SimulatedModel = None,
    gpu: options.Gpu = None,
    tp: options.TensorParallel = 1,
    memory_share: options.MemoryShare = 0.9,
    prompts: options.Prompts = None,
    n: options.Samples = 8,
    split: Annotated[bool, typer.Option("--split", help="Also try some of each pool as prefill replicas.")] = False,
    json: options.Json = None,
) -> None:
    """Predict how long a batch takes on pools of several sizes, from an earlier run or from a model and a GPU."""
    from rollyard.bench.hardware import hardware_for
    from rollyard.bench.present import table
    from rollyard.bench.simulation import best_split, predict_s
    from rollyard.bench.sources import load_workload, read_recorded_run

    sizes = ",".join(replicas or ["4,8,16"]).split(",")
    if not all(size.strip().isdecimal() and 0 < int(size) <= 4096 for size in sizes):
        raise InputError(f"--replicas takes numbers from 1 to 4096, such as 4,8,16, not {','.join(sizes)!r}")
    options.check_writable(json)
    batch, recorded = load_workload(workload, prompts, n, 0)
    recorded = read_recorded_run(like) if like else recorded
    if model and gpu and not like:
        hardware, source = hardware_for(model, gpu, tp, memory_share), f"{model} on {gpu}, from their data sheets"
    elif recorded and not (model or gpu):
        hardware = recorded.calibrate()
        source = f"{recorded.workload.name}, which took {recorded.seconds:.1f} s on {len(recorded.pool)} replicas"
    else:
        raise InputError(
            "say how fast a replica is, in one way: give an earlier run's output, or both --model and --gpu"
        )
    seconds = {size: predict_s(batch, hardware, size) for size in sorted(map(int, sizes))}
    print(f"{batch}, modelled on {source}")
    first = seconds[min(seconds)]
    rows = [(size, f"{s:.1f}", f"{first / s:.2f}", f"{size * s:,.0f}") for size, s in seconds.items()]
    print(table(("replicas", "seconds", "speed-up", "replica-seconds"), rows))
    predictions = [{"replicas": size, "seconds": s} for size, s in seconds.items()]
    for size, prediction in zip(seconds, predictions, strict=True):
        if split and (best := best_split(batch, hardware, size)):
            split_s, count = best
            prediction |= {"prefill_replicas": count, "split_seconds": split_s}
            verdict = "helps" if split_s < 0.98 * seconds[size] else "does not help"
            print(f"on {size} replicas, splitting {verdict}: at best {split_s:.1f} s, with {count} for prefill")
    replica = hardware.costs._asdict() | {"kv_tokens": hardware.kv_tokens}
    options.write_json(json, {"workload": batch.name, "modelled": True, "replica": replica, "predictions": predictions})
