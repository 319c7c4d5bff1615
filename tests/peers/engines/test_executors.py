"""Real vLLM on Ray: in a trainer's actors, under its own Ray executor, and across two nodes."""

import logging
import os
import sys

import psutil
import pytest

import servers
import tiny
from isolated import run_isolated

pytestmark = [pytest.mark.timeout(1500), pytest.mark.skipif(os.environ.get("PEER") != "vllm", reason="vLLM's alone")]
OPTIONS = {"dtype": "float32", "max_model_len": 1024, "enforce_eager": True, "device": "cpu"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its heads can be split in two, and are of a size that vLLM's CPU kernels take."""
    tiny.save_tokenizer(folder := tmp_path_factory.mktemp("small"))
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    return tiny.save_model(folder, **tiny.GROUPED | shape)


def check(yard, folder):
    from updating import load, nudged, serves

    assert serves(yard, load(folder))
    yard.update_weights(new := nudged(load(folder)))
    assert serves(yard, new)
    return new


class Trainer:
    def join(self, rank):
        import torch.distributed as dist

        dist.init_process_group("gloo", f"file://{os.environ['HOME']}/group", rank=rank, world_size=2)

    def total(self):
        import torch
        import torch.distributed as dist

        dist.all_reduce(one := torch.ones(1))
        return one.item()


def actors(folder, tp):
    import ray

    from rollyard import Yard
    from trainable import wait_until
    from updating import serves

    ray.init(num_cpus=2, include_dashboard=False)
    trainers = [ray.remote(Trainer).remote() for _ in range(2)]
    ray.get([trainer.join.remote(rank) for rank, trainer in enumerate(trainers)])
    with Yard(model=folder, backend="vllm", tp=int(tp), executor=trainers, engine_options=OPTIONS) as yard:
        new = check(yard, folder)
        assert ray.get([trainer.total.remote() for trainer in trainers]) == [2, 2]
        if tp == "1":
            next(p for p in psutil.process_iter(["cmdline"]) if "--enable-scale-out" in p.info["cmdline"]).kill()
            wait_until(lambda: serves(yard, new) and "dead" in yard.health().values(), 60)
            wait_until(lambda: set(yard.health().values()) == {"healthy"}, 300)
            assert serves(yard, new)
    assert ray.get([trainer.total.remote() for trainer in trainers]) == [2, 2]


def spread(folder, how):
    from ray.cluster_utils import Cluster

    from rollyard import Yard

    cluster = Cluster(True, head_node_args={"num_cpus": 1, "num_gpus": 2 * (how == "ray"), "include_dashboard": False})
    if how == "nodes":
        cluster.add_node(num_cpus=1)
    shape = {"executor": "ray"} if how == "ray" else {"nodes": 2}
    with Yard(model=folder, backend="vllm", tp=2, ray=cluster.address, engine_options=OPTIONS, **shape) as yard:
        check(yard, folder)


def run(*words):
    done = run_isolated(__file__, *words, env=servers.ENV, paths=[servers.PRETENDED_GPUS], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-12000:]


@pytest.mark.parametrize("tp", [1, 2])
def test_workers_live_in_a_trainers_actors_which_keep_their_process_group(small, tp):
    run("actors", small, tp)


@pytest.mark.parametrize("how", ["ray", "nodes"])
def test_a_tensor_parallel_replica_under_vllms_ray_executor_or_across_nodes(small, how):
    run("spread", small, how)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    globals()[sys.argv[1]](*sys.argv[2:])
    print("every check has passed")
    sys.modules["ray"].shutdown()  # before the nodes go, whose loss would end this process with an error
