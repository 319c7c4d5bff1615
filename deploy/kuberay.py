#!/usr/bin/env python3
"""Deploys verl with rollyard on KubeRay, trains and benchmarks. The manual is docs/kubernetes.md."""

import argparse
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from kube import Failure, apiserver, check, cluster, jobs, manifests, summary
from kube.kubectl import Kubectl


def deploy(args: argparse.Namespace) -> None:
    """Make the volume and the RayCluster, and wait for its pods."""
    kubectl = Kubectl(args.context, args.namespace)
    items = manifests.cluster(args.image, args.llmd, args.nodes, args.gpus, args.storage_class)
    cluster.deploy(kubectl, items, args.wait_s)


def train(args: argparse.Namespace) -> None:
    """Run GRPO as a RayJob, and show its log."""
    kubectl = Kubectl(args.context, args.namespace)
    found = jobs.cluster_for(kubectl, [args.routing])
    jobs.run(kubectl, found, args.routing, args.overrides, args.logs, args.wait_s)


def benchmark(args: argparse.Namespace) -> None:
    """Run a few steps with each routing in turn, and compare their generation times."""
    kubectl, logs = Kubectl(args.context, args.namespace), []
    found = jobs.cluster_for(kubectl, args.routing or [])
    possible = [routing for routing in manifests.ROUTINGS if routing != "llmd" or manifests.has_picker(found)]
    # verl stops at whichever limit comes first, and an epoch has at least one step.
    limits = [f"trainer.total_training_steps={args.steps}", f"trainer.total_epochs={args.steps}"]
    overrides = [*limits, "trainer.save_freq=-1", "trainer.resume_mode=disable", *args.overrides]
    for routing in args.routing or possible:
        logs.append(jobs.run(kubectl, found, routing, overrides, args.logs, args.wait_s))
    print(summary.table(logs))


def compare(args: argparse.Namespace) -> None:
    """Print the benchmark's table from saved logs."""
    print(summary.table(args.files))


def delete(args: argparse.Namespace) -> None:
    """Remove the jobs and the RayCluster."""
    cluster.delete(Kubectl(args.context, args.namespace), args.volume)


def check_manifests(args: argparse.Namespace) -> None:
    """Check the manifests on a throw-away API server."""
    crds = check.find_crds(args.crds)
    with apiserver.temporary_cluster() as kubectl:
        check.check(kubectl, crds)


def at_least(minimum: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return count


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(description=__doc__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: Callable[..., None], *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__, parents=parents)
        subparser.set_defaults(handler=handler)
        return subparser

    target_args, wait_args, job_args = (argparse.ArgumentParser(add_help=False) for _ in range(3))
    target_args.add_argument("--context", required=True, help="of kubectl; the current one is never assumed")
    target_args.add_argument("--namespace", help="by default the context's")
    wait_args.add_argument("--wait-s", type=at_least(0), default=1800, help="for pods or a job to start (%(default)s)")
    job_args.add_argument("--logs", type=Path, default=Path("out/kuberay"), help="the folder for them (%(default)s)")
    job_args.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="for verl's Hydra config")

    add = command("deploy", deploy, target_args, wait_args).add_argument
    add("--image", required=True, help="built from deploy/Dockerfile")
    add("--llmd", action="store_true", help="add llm-d's Endpoint Picker")
    add("--nodes", type=at_least(1), default=1, help="worker pods (%(default)s)")
    add("--gpus", type=at_least(1), default=8, help="in each worker pod (%(default)s)")
    add("--storage-class", help="one with ReadWriteMany; by default the cluster's")
    add = command("train", train, target_args, wait_args, job_args).add_argument
    add("--routing", choices=manifests.ROUTINGS, default="rollyard", help="(%(default)s)")
    add = command("benchmark", benchmark, target_args, wait_args, job_args).add_argument
    add(
        "--routing", choices=manifests.ROUTINGS, action="append", help="repeatable; by default all that the cluster has"
    )
    add("--steps", type=at_least(2), default=6, help="of each run, whose first is not counted (%(default)s)")
    command("compare", compare).add_argument("files", nargs="+", type=Path, metavar="LOG")
    add = command("delete", delete, target_args).add_argument
    add("--volume", action="store_true", help="the volume too, with its models, data and checkpoints")
    add = command("check", check_manifests).add_argument
    add("--crds", type=Path, required=True, help="the folder ray-operator/config/crd/bases of KubeRay's repository")
    return top


def main() -> None:
    args = parser().parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # kubectl writes to the same stream
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the check's servers end too
    try:
        args.handler(args)
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
