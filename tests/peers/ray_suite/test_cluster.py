"""A pool and its workers on two Ray nodes, with a real model: `make test-peer PEER=ray`."""

import logging
import os
import sys
import time

import psutil
import pytest

import servers
from isolated import run_isolated

pytestmark = pytest.mark.timeout(1200)
TOKENS, ROWS = 16, 20


def processes(pattern):
    found = psutil.process_iter(["cmdline", "status"])
    return [p for p in found if pattern in " ".join(p.info["cmdline"] or ()) and p.info["status"] != "zombie"]


def kill_one(pattern):
    """Kill a process of this test's own Ray cluster."""
    descendants = psutil.Process().children(recursive=True)
    next(process for process in processes(pattern) if process in descendants).kill()


def two_nodes():
    from ray.cluster_utils import Cluster

    cluster = Cluster(True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    return cluster, cluster.add_node(num_cpus=2)


def survive_faults(folder):
    import ray

    from rollyard import Sampling, Yard
    from trainable import wait_until
    from updating import gaps, load, nudged

    async def agent(episode):
        episode.metadata["worker"] = os.getpid()
        for _ in range(2):
            await episode.generate(max_tokens=TOKENS)
            episode.append_tokens([30])

    def kill_the_node():
        on_node = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
        assert {*on_node} & {*processes("serve.embedded")} and {*on_node} & {*processes("RollyardWorker")}
        cluster.remove_node(node, allow_graceful=False)
        wait_until(lambda: len(processes("serve.embedded")) == 1, 60)

    cluster, node = two_nodes()
    faults = {
        0: lambda: kill_one("serve.embedded"),
        2: lambda: kill_one("RollyardWorker"),
        4: kill_the_node,
        6: lambda: cluster.add_node(num_cpus=2),
    }
    prompts, samples, model = [[*range(40, 50), 50 + row] for row in range(ROWS)], [], load(folder)
    settings = {"n": 2, "sampling": Sampling(ignore_eos=True), "agent": agent, "reward": lambda text: len(text)}
    with Yard(model=folder, replicas=2, workers=2, ray=cluster.address) as yard:
        for step, batch in enumerate(yard.stream(prompts, groups_per_batch=2, max_staleness=2, **settings)):
            samples += batch
            assert all(s.segments[0].versions[0] >= step - 2 for s in batch), [s.error for s in batch]
            if step in faults:
                time.sleep(1)  # the samples that this batch has made room for are then under way
                faults[step]()
            yard.update_weights(nudged(model, step + 1, 0.02), mode="recompute")
            if step in (1, 3, 8):  # so that the node is killed with both kinds on it, and its successor gets work
                wait_until(lambda: list(yard.health().values()) == ["healthy"] * 2, 120)
            print(step, yard.health())
        assert ray.available_resources().get("CPU", 0) == 0
    wait_until(lambda: ray.available_resources().get("CPU") == 4 and not processes("serve.embedded"))
    assert sorted((s.row, s.sample) for s in samples) == [(row, n) for row in range(ROWS) for n in range(2)]
    assert all((s.error, s.generated_tokens, s.reward) == (None, 2 * TOKENS, len(s.text)) for s in samples)
    model, worst, segments = load(folder), 0.0, [sample.segments[0] for sample in samples]
    for version in range(step + 1):
        for segment in segments:
            if (own := segment.versions == version).any():
                worst = max(worst, gaps(model, segment)[own].max())
        nudged(model, version + 1, 0.02)
    outcomes = [event.outcome for segment in segments for event in segment.events]
    print(f"gap {worst:.1e}; { ({outcome: outcomes.count(outcome) for outcome in set(outcomes)}) }")
    assert worst < 1e-3 < gaps(model, segments[-1])[segments[-1].versions >= 0].max()
    assert {"broken", "saved"} <= set(outcomes), "the faults must have met running samples"


def share_batch_and_fail_launch(folder):
    import ray

    from rollyard import Sampling, SetupError, Yard
    from rollyard.cluster import supervisor
    from trainable import wait_until

    cluster, _ = two_nodes()
    with Yard(model=folder, ray=cluster.address, workers=1) as yard:
        batch = yard.generate(["a", "bcd", "ef", "g"], n=2, sampling=Sampling(max_tokens=6))

    @ray.remote
    def train(share):
        return share.to_tensors(), share.samples[0].segments[0].response_ids.flags.writeable

    for rank, (tensors, writeable) in enumerate(ray.get([train.remote(share) for share in batch.to_ray(2)])):
        assert not writeable and all(tensors[name].equal(t) for name, t in batch.share(rank, 2).to_tensors().items())
    supervisor.PLACEMENT_TIMEOUT_S = 1
    with pytest.raises(SetupError, match="still waits for 3 CPUs on 3 nodes"):
        Yard(model=folder, backend="vllm", tp=3, nodes=3, ray="auto")
    with pytest.raises(SetupError, match="No module named"):
        Yard(model=folder, backend="vllm", ray="auto")
    wait_until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"})


def run(*args):
    result = run_isolated(__file__, *args, capture_output=True)
    print(result.stdout[-3000:])
    assert result.returncode == 0, result.stderr[-8000:]


def test_killing_a_replica_a_worker_and_a_node_loses_no_sample_and_no_version():
    run("survive_faults", servers.download())


def test_shares_go_through_the_object_store_and_a_failed_launch_holds_nothing(model):
    run("share_batch_and_fail_launch", model)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    globals()[sys.argv[1]](sys.argv[2])
    print("every check has passed")
    sys.modules["ray"].shutdown()  # before the nodes go, whose loss would end this process with an error
