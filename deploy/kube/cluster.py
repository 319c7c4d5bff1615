"""This module creates, finds and deletes the RayCluster."""

from kube import Failure
from kube.kubectl import Kubectl, Object
from kube.manifests import NAME

KIND = "rayclusters.ray.io"


def find(kubectl: Kubectl) -> Object | None:
    try:
        return kubectl.get(KIND, NAME)
    except Failure as error:
        if "doesn't have a resource type" in str(error):
            raise Failure(f"the cluster of `{kubectl}` has no KubeRay: install its operator") from None
        raise


def deploy(kubectl: Kubectl, items: list[Object], wait_s: int) -> None:
    if find(kubectl):  # KubeRay would keep the old pods under a new spec
        raise Failure(f"the RayCluster {NAME} is there already: to change it, run `delete`, which keeps the volume")
    for item in items:
        if item["kind"] == "PersistentVolumeClaim" and kubectl.get("persistentvolumeclaims", NAME):
            print(f"persistentvolumeclaim/{NAME} is kept as it is")
        else:
            print(kubectl.send("apply", item))
    if not wait_s:
        return
    print(f"Waiting up to {wait_s} s for its pods")
    try:
        kubectl("wait", f"{KIND}/{NAME}", "--for=condition=RayClusterProvisioned", f"--timeout={wait_s}s")
    except Failure as error:
        describe_command = f"{kubectl} describe pods --selector=ray.io/cluster={NAME}"
        raise Failure(f"{error}\nThe cluster stays, and may still come up. See `{describe_command}`") from None


def delete(kubectl: Kubectl, volume: bool) -> None:
    find(kubectl)
    kinds = f"rayjobs.ray.io,{KIND},configmaps{',persistentvolumeclaims' if volume else ''}"
    selector = f"--selector=app.kubernetes.io/name={NAME}"
    # In the foreground, so that the next deployment does not meet pods that are on their way out.
    kubectl("delete", kinds, selector, "--cascade=foreground", "--timeout=10m", stream=True)
