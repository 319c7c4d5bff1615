"""Run `rollyard bench executors` on a CPU with its own Ray. Usage, in vLLM's environment: executors.py ROWS FLAG..."""

import sys

import servers
from isolated import run_isolated

OPTIONS = ["dtype=float32", "max_model_len=1024", "enforce_eager=true", "device=cpu"]
PROGRAM = "import ray, rollyard.cli; ray.init(num_cpus=2, num_gpus=1, include_dashboard=False); rollyard.cli.main()"

if __name__ == "__main__":
    args = ["bench", "executors", "--model", servers.download(), "--rows", *sys.argv[1:]]
    args += [f"--engine-option={option}" for option in OPTIONS]
    sys.exit(run_isolated("-c", PROGRAM, *args, env=servers.ENV, paths=[servers.PRETENDED_GPUS]).returncode)
