"""This module has an API server validate every manifest, and checks that it rejects some broken ones."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from kube import Failure, manifests
from kube.kubectl import Kubectl, Object


def find_crds(folder: Path) -> list[Path]:
    files = [folder / f"ray.io_{plural}.yaml" for plural in ("rayclusters", "rayjobs")]
    if missing := [file.name for file in files if not file.is_file()]:
        raise Failure(f"{folder} lacks {' and '.join(missing)}: --crds is KubeRay's ray-operator/config/crd/bases")
    return files


def check(kubectl: Kubectl, crds: list[Path]) -> None:
    print(f"Kubernetes {json.loads(kubectl('get', '--raw=/version'))['gitVersion']}")
    for file in crds:
        _install_crd(kubectl, file)
    for source, items in _valid_manifests():
        for item in items:
            _validate(kubectl, item)
        print(f"accepted  {source}: {', '.join(item['kind'] for item in items)}")
    for fault, item, word in _broken_manifests():
        try:
            _validate(kubectl, item)
        except Failure as error:
            if word not in str(error):
                raise
            print(f"rejected  {fault}, as it must be")
        else:
            raise Failure(f"{fault} was accepted, so the check proves nothing: are these KubeRay's own CRDs?")
    print("The manifests pass")


def _install_crd(kubectl: Kubectl, crd: Path) -> None:
    """Create a CRD, and poll until it is served. `kubectl wait` fails on a CRD that has no conditions yet."""
    kubectl("create", f"--filename={crd}")
    for _ in range(60):
        if crd.stem.removeprefix("ray.io_") in kubectl("api-resources", "--api-group=ray.io", "--output=name"):
            return
        time.sleep(0.5)
    raise Failure(f"the API server does not serve the resource of {crd}: is it KubeRay's own CRD?")


def _validate(kubectl: Kubectl, item: Object) -> None:
    """Validate an object and its pods. The CRD knows a pod's fields but not its rules, such as those for mounts."""
    kubectl.send("create", item, "--dry-run=server")
    for spec in manifests.pods(item) if item["kind"] == "RayCluster" else []:
        _validate(kubectl, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec})


def _valid_manifests() -> Iterator[tuple[str, list[Object]]]:
    for file in sorted(manifests.FOLDER.glob("*/kustomization.yaml")):
        yield file.parent.name, manifests.render(file.parent.name)
    for llmd in (False, True):
        items = manifests.cluster("example/image:1", llmd, nodes=2, gpus=4, storage_class="shared")
        yield "deploy --llmd" if llmd else "deploy", items
    for routing in manifests.ROUTINGS:
        yield (
            f"train --routing {routing}",
            [manifests.job(routing, "verl", _ray_cluster(items), ["trainer.save_freq=1"])],
        )


def _broken_manifests() -> Iterator[tuple[str, Object, str]]:
    """Yield a description, a broken object, and a word that the server's error must contain."""
    misspelt, unmounted = (_ray_cluster(manifests.render("cluster")) for _ in range(2))
    misspelt["spec"]["workerGroupSpecs"][0]["replicaz"] = 1
    yield "a RayCluster with an unknown field", misspelt, "replicaz"
    del manifests.pods(unmounted)[0]["volumes"]
    yield "a RayCluster that mounts a missing volume", unmounted, "volumeMounts"
    (mistyped,) = manifests.render("job-native")
    mistyped["spec"]["entrypoint"] = ["bash"]
    yield "a RayJob with a list for a string", mistyped, "spec.entrypoint"


def _ray_cluster(items: list[Object]) -> Object:
    return next(item for item in items if item["kind"] == "RayCluster")
