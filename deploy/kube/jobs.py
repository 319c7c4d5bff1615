"""This module runs a RayJob to its end, and saves its log."""

import secrets
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kube import Failure, cluster, manifests
from kube.kubectl import Kubectl, Object

KIND = "rayjobs.ray.io"
FINAL_STATES = ("Complete", "Failed", "ValidationFailed")
POLL_S = 3


def cluster_for(kubectl: Kubectl, routings: Sequence[str]) -> Object:
    if not (found := cluster.find(kubectl)):
        raise Failure(f"`{kubectl}` finds no RayCluster {manifests.NAME}: run `deploy` first")
    if "llmd" in routings and not manifests.has_picker(found):
        raise Failure("this cluster has no llm-d: run `delete` and `deploy --llmd`, or choose another --routing")
    return found


def run(kubectl: Kubectl, ray_cluster: Object, routing: str, overrides: Sequence[str], logs: Path, wait_s: int) -> Path:
    """Run a job, and return the file with its log. `wait_s` limits only the time until the job starts."""
    name = f"verl-{routing}-{secrets.token_hex(3)}"
    logs.mkdir(parents=True, exist_ok=True)
    log = logs / f"{name}.log"
    print(kubectl.send("create", manifests.job(routing, name, ray_cluster, overrides)))
    try:
        status = _wait(kubectl, name, lambda status: bool(status.get("jobStatus")), wait_s)
        if status.get("jobStatus"):
            try:
                kubectl(*_log_command(kubectl, name), "--follow", stream=True)
            except Failure:
                print("The log's stream broke. Waiting for the job's end", file=sys.stderr)
            status = _wait(kubectl, name, lambda _: False, float("inf"))
    except (Failure, KeyboardInterrupt):
        print(f"The job is left as it is. To end it: {kubectl} delete {KIND} {name}", file=sys.stderr)
        raise
    try:
        log.write_text(kubectl(*_log_command(kubectl, name)))
        where = f"Its log is in {log}"
    except Failure as error:
        where = f"Its log cannot be read: {error}"
    if status.get("jobStatus") != "SUCCEEDED":
        state = status.get("jobStatus") or status["jobDeploymentStatus"]
        raise Failure(f"the job {name} ended as {state}: {status.get('message', 'no reason given')}\n{where}")
    print(f"The job {name} succeeded. {where}")
    return log


def _wait(kubectl: Kubectl, name: str, is_reached: Callable[[Object], bool], wait_s: float) -> Object:
    deadline = time.monotonic() + wait_s
    while item := kubectl.get(KIND, name):
        status: Object = item.get("status", {})
        if status.get("jobDeploymentStatus") in FINAL_STATES or is_reached(status):
            return status
        if (left_s := deadline - time.monotonic()) <= 0:
            raise Failure(f"the job {name} has not started in {wait_s} s: are KubeRay's operator and the pods running?")
        time.sleep(min(POLL_S, left_s))
    raise Failure(f"the job {name} was deleted")


def _log_command(kubectl: Kubectl, name: str) -> list[str]:
    selector = f"--selector=ray.io/cluster={manifests.NAME},ray.io/node-type=head"
    if not (heads := kubectl("get", "pods", selector, "--output=name").split()):
        raise Failure("the cluster has no head pod")
    return ["exec", heads[0], "--container=ray", "--", "ray", "job", "logs", "--address=http://127.0.0.1:8265", name]
