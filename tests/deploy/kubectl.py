"""A stand-in for kubectl and the operator behind it. Its cluster is the JSON file that $CLUSTER names."""

import json
import os
import sys
from pathlib import Path

STEP = "\x1b[36m(TaskRunnerV1 pid=7)\x1b[0m step:{} - response_length/mean:600.5 - timing_s/gen:{} - timing_s/step:99.0"
GENERATION_S = {"native": 40.0, "rollyard": 30.0, "llmd": 36.0}
KINDS = {
    "rayclusters.ray.io": "RayCluster",
    "rayjobs.ray.io": "RayJob",
    "persistentvolumeclaims": "PersistentVolumeClaim",
}


def kustomize(folder):
    """Imitate `kubectl kustomize` for resources, and for JSON patches that add or replace."""
    import yaml

    def load(name):
        return json.loads(json.dumps(yaml.safe_load((folder / name).read_text())))  # JSON undoes YAML's aliases

    kustomization, items = load("kustomization.yaml"), []
    for name in kustomization["resources"]:
        items += kustomize(folder / name) if (folder / name).is_dir() else [load(name)]
    for patch in kustomization.get("patches", []):
        for step in load(patch["path"]) if "path" in patch else yaml.safe_load(patch["patch"]):
            (target,) = (item for item in items if item["kind"] == patch["target"]["kind"])
            *parents, last = step["path"].split("/")[1:]
            for key in parents:
                target = target[int(key) if key.isdigit() else key]
            if last == "-":
                target.append(step["value"])
            else:
                target[last] = step["value"]
    return items


def respond(args, state):
    match args:
        case ["kustomize", folder]:
            return "\n---\n".join(map(json.dumps, kustomize(Path(folder))))
        case [verb, *_] if verb in state["refuses"]:
            sys.exit(state["refuses"][verb])
        case ["apply" | "create"]:
            item = json.load(sys.stdin)
            state["objects"][f"{item['kind']}/{item['metadata']['name']}"] = item | {"status": state["status"]}
        case ["get", "pods"]:
            return "pod/head"
        case ["get", kind, name]:
            return json.dumps(item) if (item := state["objects"].get(f"{KINDS[kind]}/{name}")) else ""
        case ["exec", *_, job]:
            generation_s = GENERATION_S[job.split("-")[1]]
            return "\n".join(STEP.format(*pair) for pair in enumerate([500.0, generation_s - 1, generation_s + 1], 1))
    return ""


if __name__ == "__main__":
    file = Path(os.environ["CLUSTER"])
    state = json.loads(file.read_text())
    state["calls"].append(sys.argv[1:])
    try:
        print(respond([word for word in sys.argv[1:] if not word.startswith("--")], state), end="")
    finally:
        file.write_text(json.dumps(state))
