#!/usr/bin/env python3
"""Deploys verl with rollyard on KubeRay, trains and benchmarks. The manual is docs/kubernetes.md."""

import argparse
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from kube import Failure, apiserver, check, cluster, jobs, manifests, summary
from kube.kubectl import Kubectl


def deploy(given: argparse.Namespace) -> None:
    """Make the volume and the RayCluster, and wait for its pods."""
    kubectl = Kubectl(given.context, given.namespace)
    items = manifests.cluster(given.image, given.llmd, given.nodes, given.gpus, given.storage_class)
    cluster.deploy(kubectl, items, given.wait_s)


def train(given: argparse.Namespace) -> None:
    """Run GRPO as a RayJob, and show its log."""
    kubectl = Kubectl(given.context, given.namespace)
    found = jobs.cluster_for(kubectl, [given.routing])
    jobs.run(kubectl, found, given.routing, given.overrides, given.logs, given.wait_s)


def benchmark(given: argparse.Namespace) -> None:
    """Run a few steps with each routing in turn, and compare their generation times."""
    kubectl, logs = Kubectl(given.context, given.namespace), []
    found = jobs.cluster_for(kubectl, given.routing or [])
    possible = [routing for routing in manifests.ROUTINGS if routing != "llmd" or manifests.has_picker(found)]
    # verl stops at whichever limit comes first, and an epoch has at least one step.
    limits = [f"trainer.total_training_steps={given.steps}", f"trainer.total_epochs={given.steps}"]
    overrides = [*limits, "trainer.save_freq=-1", "trainer.resume_mode=disable", *given.overrides]
    for routing in given.routing or possible:
        logs.append(jobs.run(kubectl, found, routing, overrides, given.logs, given.wait_s))
    print(summary.table(logs))


def compare(given: argparse.Namespace) -> None:
    """Print the benchmark's table from saved logs."""
    print(summary.table(given.files))


def delete(given: argparse.Namespace) -> None:
    """Remove the jobs and the RayCluster."""
    cluster.delete(Kubectl(given.context, given.namespace), given.volume)


def check_manifests(given: argparse.Namespace) -> None:
    """Check the manifests on a throw-away API server."""
    crds = check.find_crds(given.crds)
    with apiserver.throw_away() as kubectl:
        check.check(kubectl, crds)


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(description=__doc__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, work: Callable[..., None], *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=work.__doc__, description=work.__doc__, parents=parents)
        made.set_defaults(work=work)
        return made

    place, waits, job = (argparse.ArgumentParser(add_help=False) for _ in range(3))
    place.add_argument("--context", required=True, help="of kubectl; the current one is never assumed")
    place.add_argument("--namespace", help="by default the context's")
    waits.add_argument("--wait-s", type=at_least(0), default=1800, help="for pods or a job to start (%(default)s)")
    job.add_argument("--logs", type=Path, default=Path("out/kuberay"), help="the folder for them (%(default)s)")
    job.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="for verl's Hydra config")

    add = command("deploy", deploy, place, waits).add_argument
    add("--image", required=True, help="built from deploy/Dockerfile")
    add("--llmd", action="store_true", help="add llm-d's Endpoint Picker")
    add("--nodes", type=at_least(1), default=1, help="worker pods (%(default)s)")
    add("--gpus", type=at_least(1), default=8, help="in each worker pod (%(default)s)")
    add("--storage-class", help="one with ReadWriteMany; by default the cluster's")
    add = command("train", train, place, waits, job).add_argument
    add("--routing", choices=manifests.ROUTINGS, default="rollyard", help="(%(default)s)")
    add = command("benchmark", benchmark, place, waits, job).add_argument
    add(
        "--routing", choices=manifests.ROUTINGS, action="append", help="repeatable; by default all that the cluster has"
    )
    add("--steps", type=at_least(2), default=6, help="of each run, whose first is not counted (%(default)s)")
    command("compare", compare).add_argument("files", nargs="+", type=Path, metavar="LOG")
    add = command("delete", delete, place).add_argument
    add("--volume", action="store_true", help="the volume too, with its models, data and checkpoints")
    add = command("check", check_manifests).add_argument
    add("--crds", type=Path, required=True, help="the folder ray-operator/config/crd/bases of KubeRay's repository")
    return top


def main() -> None:
    given = parser().parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # kubectl writes to the same stream
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the check's servers end too
    try:
        given.work(given)
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
