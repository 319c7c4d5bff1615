"""The actor for open-instruct on real Ray, with its queues and a real engine: `make test-peer PEER=ray`."""

import sys

import pytest

import instruct
from isolated import run_isolated

pytestmark = pytest.mark.timeout(600)


class Manager:
    stopped = True

    def should_stop(self):
        return self.stopped

    def go(self):
        self.stopped = False


def main(folder):
    import ray
    import torch
    from ray.util.queue import Empty, Queue

    from rollyard.integrations.open_instruct import LLMRayActor
    from updating import load, nudged

    ray.init(num_cpus=4, include_dashboard=False, runtime_env={"worker_process_setup_hook": "instruct.install"})
    queues = {name: Queue() for name in ("prompt_queue", "results_queue", "eval_results_queue")}
    manager, weights = ray.remote(Manager).remote(), [load(folder), nudged(load(folder))]
    settings = {"model": folder, "backend": "local", "actor_manager": manager, "inflight_updates": False}
    settings |= {"num_gpus": 1, "bundle_indices": [0], "noset_visible_devices": False, "dtype": "float32"}
    actors = [ray.remote(LLMRayActor).remote(**settings, **queues) for _ in range(2)]
    assert all(ray.get([actor.ready.remote() for actor in actors]))
    for step, model in enumerate(weights):
        for index in range(12):
            queues["prompt_queue"].put(instruct.request(index, [10 + index, 11], max_tokens=16))
        if not step:
            with pytest.raises(Empty):
                queues["results_queue"].get(timeout=1)
            manager.go.remote()
        results = [queues["results_queue"].get(timeout=60) for _ in range(12)]
        assert sorted(result.index for result in results) == list(range(12))
        for result in results:
            ids = torch.tensor([10 + result.index, 11, *result.responses[0]])
            expected = model(ids[None]).logits[0, 1:-1].log_softmax(-1).gather(1, ids[2:, None])[:, 0]
            assert result.model_step == step and (expected - torch.tensor(result.logprobs[0])).abs().max() < 1e-3
        ray.get([actor.update_weights.remote(weights[1].state_dict(), 1) for actor in actors])
    ray.get([actor.check_background_threads.remote() for actor in actors])


def test_two_actors_share_a_queue_and_take_an_update(model):
    done = run_isolated(__file__, model, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]


if __name__ == "__main__":
    main(sys.argv[1])
