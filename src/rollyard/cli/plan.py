"""`rollyard plan`."""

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
    from rollyard.bench.choose import choose_workload
    from rollyard.bench.hardware import hardware_for
    from rollyard.bench.plan import best_split, calibrate, predict
    from rollyard.bench.present import table
    from rollyard.bench.replay import read_recording

    words = ",".join(replicas or ["4,8,16"]).split(",")
    if not all(word.strip().isdecimal() and 0 < int(word) <= 4096 for word in words):
        raise InputError(f"--replicas takes numbers from 1 to 4096, such as 4,8,16, not {','.join(words)!r}")
    options.check_writable(json)
    batch, recording = choose_workload(workload, prompts, n, 0)
    recording = read_recording(like) if like else recording
    if model and gpu and not like:
        hardware, source = hardware_for(model, gpu, tp, memory_share), f"{model} on {gpu}, from their data sheets"
    elif recording and not (model or gpu):
        hardware = calibrate(recording)
        source = f"{recording.workload.name}, which took {recording.seconds:.1f} s on {len(recording.pool)} replicas"
    else:
        raise InputError(
            "say how fast a replica is, in one way: give an earlier run's output, or both --model and --gpu"
        )
    seconds = {size: predict(batch, hardware, size).seconds for size in sorted(map(int, words))}
    print(f"{batch.name}: {batch.samples:,} samples of {len(batch.tasks):,} prompts, modelled on {source}")
    first = seconds[min(seconds)]
    rows = [(size, f"{s:.1f}", f"{first / s:.2f}", f"{size * s:,.0f}") for size, s in seconds.items()]
    print(table(("replicas", "seconds", "speed-up", "replica-seconds"), rows))
    predictions = [{"replicas": size, "seconds": s} for size, s in seconds.items()]
    for prediction in predictions if split else ():
        size = int(prediction["replicas"])
        if found := best_split(batch, hardware, size):
            prediction |= {"prefill_replicas": found[0], "split_seconds": found[1]}
            verdict = "helps" if found[1] < 0.98 * seconds[size] else "does not help"
            print(f"on {size} replicas, splitting {verdict}: at best {found[1]:.1f} s, with {found[0]} for prefill")
    facts = hardware.costs._asdict() | {"kv_tokens": hardware.kv_tokens}
    options.write_json(json, {"workload": batch.name, "modelled": True, "replica": facts, "predictions": predictions})
