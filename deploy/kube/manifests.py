"""This module renders the manifests, and fills in the user's choices."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import yaml

from kube.kubectl import Object, execute

FOLDER = Path(__file__).resolve().parents[1] / "manifests"
NAME = "rollyard-verl"  # of the cluster and its volume, of the image to be replaced, and in every object's label
GPU = "nvidia.com/gpu"
ROUTINGS = ("native", "rollyard", "llmd")


def render(overlay: str) -> list[Object]:
    return list(yaml.safe_load_all(execute("kubectl", "kustomize", str(FOLDER / overlay))))


def cluster(image: str, llmd: bool, nodes: int, gpus: int, storage_class: str | None) -> list[Object]:
    items = {item["kind"]: item for item in render("cluster-llmd" if llmd else "cluster")}
    if storage_class:
        items["PersistentVolumeClaim"]["spec"]["storageClassName"] = storage_class
    for pod in pods(items["RayCluster"]):
        for container in pod["containers"] + pod.get("initContainers", []):
            if container["image"] == NAME:
                container["image"] = image
    group = items["RayCluster"]["spec"]["workerGroupSpecs"][0]
    group.update(replicas=nodes, minReplicas=nodes, maxReplicas=nodes)
    group["template"]["spec"]["containers"][0]["resources"]["limits"][GPU] = gpus
    return list(items.values())


def job(routing: str, name: str, ray_cluster: Object, overrides: Sequence[str]) -> Object:
    """Return a RayJob that uses all of the cluster's GPUs."""
    (item,) = render(f"job-{routing}")
    group = ray_cluster["spec"]["workerGroupSpecs"][0]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"][GPU]
    shape = [f"trainer.nnodes={group['replicas']}", f"trainer.n_gpus_per_node={gpus}"]
    item["metadata"]["name"] = item["spec"]["jobId"] = name
    item["spec"]["entrypoint"] += f" {shlex.join([*shape, f'trainer.experiment_name={name}', *overrides])}"
    return item


def pods(ray_cluster: Object) -> list[Object]:
    spec = ray_cluster["spec"]
    return [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


def has_picker(ray_cluster: Object) -> bool:
    return any(container["name"] == "picker" for pod in pods(ray_cluster) for container in pod["containers"])
