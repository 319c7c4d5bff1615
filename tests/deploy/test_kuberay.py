"""deploy/kuberay.py against a stand-in for kubectl. Its `check` needs a real API server: see docs/kubernetes.md."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rollyard.schedule.choice import choose

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"


class FakeCluster:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "cluster.json"
        succeeded = {"jobStatus": "SUCCEEDED", "jobDeploymentStatus": "Complete"}
        self.file.write_text(json.dumps({"calls": [], "objects": {}, "refuses": {}, "status": succeeded}))
        self.program("kubectl", f'exec "{sys.executable}" "{Path(__file__).with_name("kubectl.py")}" "$@"')

    def program(self, name, line):
        (self.folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (self.folder / name).chmod(0o755)

    def __getitem__(self, key):
        return json.loads(self.file.read_text())[key]

    def set(self, **changes):
        self.file.write_text(json.dumps(json.loads(self.file.read_text()) | changes))

    def all(self, kind):
        return [item for item in self["objects"].values() if item["kind"] == kind]

    def run(self, line, code=0):
        args, env = [sys.executable, DEPLOY / "kuberay.py"], {"PATH": str(self.folder), "CLUSTER": str(self.file)}
        result = subprocess.run([*args, *shlex.split(line)], env=env, cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
        return result.stderr if code else result.stdout


@pytest.fixture
def cluster(tmp_path):
    return FakeCluster(tmp_path)


def test_a_benchmark_runs_each_routing_in_the_chosen_context_alone(cluster):
    target = "--context lab --namespace rl"
    cluster.run(f"deploy {target} --image mine:1 --llmd --nodes 2 --gpus 4")
    assert '"image": "rollyard-verl"' not in json.dumps(cluster.all("RayCluster"))
    rows = [line.split() for line in cluster.run(f"benchmark {target} --steps 3").splitlines()[-3:]]
    assert [(row[0].split("-")[1], *row[1:]) for row in rows] == [
        ("native", "2", "40.0", "39.0", "41.0", "600", "1.00"),
        ("rollyard", "2", "30.0", "29.0", "31.0", "600", "0.75"),
        ("llmd", "2", "36.0", "35.0", "37.0", "600", "0.90"),
    ]
    for job in cluster.all("RayJob"):
        args = shlex.split(job["spec"]["entrypoint"])
        assert {"trainer.nnodes=2", "trainer.n_gpus_per_node=4", "trainer.total_training_steps=3"} <= set(args)
        assert any("AgentLoopManager" in word for word in args) != ("native" in job["metadata"]["name"])
    cluster.run(f"delete {target}")
    assert "persistentvolumeclaims" not in " ".join(cluster["calls"][-1])
    assert all(call[:2] == ["--context=lab", "--namespace=rl"] or call[0] == "kustomize" for call in cluster["calls"])


def test_the_llmd_job_fits_rollyard_and_the_picker_and_its_overrides_reach_verl_whole(cluster):
    cluster.run("deploy --context lab --image mine:1 --llmd")
    overrides = ["data.train_files=['/shared/a b.parquet']", "trainer.project_name=${oc.env:USER}"]
    cluster.run(f"train --context lab --routing llmd {shlex.join(overrides)}")
    cluster.program("python3", 'printf "%s\\n" "$@"')
    line = cluster.all("RayJob")[0]["spec"]["entrypoint"].replace("/opt/rollyard", shlex.quote(str(DEPLOY)))
    args = subprocess.check_output(line, shell=True, text=True, env={"PATH": f"{cluster.folder}:/usr/bin:/bin"})
    args = args.splitlines()
    assert args[:2] == ["-m", "verl.trainer.main_ppo"] and args[-2:] == overrides

    manager, scheduler = (word for word in args if word.startswith("+"))
    source = ROOT / "src/rollyard/integrations/verl"
    key, _, value = scheduler.partition("=")
    assert manager in (source / "__init__.py").read_text()
    assert f'OPTIONS = "{key[1:].removesuffix(".scheduler")}"' in (source / "manager.py").read_text()
    _, llmd = choose(json.loads(value))
    ray, picker = cluster.all("RayCluster")[0]["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert f"--grpc-port={llmd.address.removeprefix('127.0.0.1:')}" in picker["args"] and not llmd.falls_back
    plugins = yaml.safe_load((DEPLOY / "manifests/cluster-llmd/picker.yaml").read_text())["plugins"]
    assert plugins[0]["parameters"]["path"] == llmd.endpoints
    for container in (ray, picker):
        assert str(Path(llmd.endpoints).parent) in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_the_image_asks_for_extras_that_exist():
    (extras,) = re.findall(r"/opt/rollyard\[(.*?)\]", (DEPLOY / "Dockerfile").read_text())
    assert all(f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text() for extra in extras.split(","))


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("delete", 2, "--context"),
        ("delete --context ''", 1, "--context is empty"),
        ("delete --context lab --namespace ''", 1, "--namespace is empty"),
        ("benchmark --context lab --steps 1", 2, "at least 2"),
        ("check --crds nowhere", 1, "nowhere lacks ray.io_rayclusters.yaml"),
        ("compare missing.log", 1, "missing.log"),
    ],
)
def test_bad_input_reaches_no_cluster(cluster, line, code, message):
    assert message in cluster.run(line, code) and not cluster["calls"]


def test_it_says_what_is_missing(cluster):
    assert "run `deploy` first" in cluster.run("train --context lab", 1)
    cluster.run("deploy --context lab --image mine:1")
    assert "is there already" in cluster.run("deploy --context lab --image mine:2", 1)
    assert "deploy --llmd" in cluster.run("benchmark --context lab --routing native --routing llmd", 1)
    assert not cluster.all("RayJob")
    cluster.set(refuses={"get": 'error: the server doesn\'t have a resource type "rayclusters"'})
    assert "has no KubeRay" in cluster.run("train --context lab", 1)
    for plural in ("rayclusters", "rayjobs"):
        (cluster.folder / f"ray.io_{plural}.yaml").touch()
    assert "needs etcd, kube-apiserver on the PATH, or micromamba" in cluster.run("check --crds .", 1)


def test_a_job_that_fails_or_never_starts_fails_the_script(cluster):
    cluster.run("deploy --context lab --image mine:1")
    cluster.set(status={"jobStatus": "FAILED", "jobDeploymentStatus": "Failed", "message": "out of memory"})
    assert "ended as FAILED: out of memory" in cluster.run("train --context lab", 1)
    assert "step:3" in next(cluster.folder.glob("out/kuberay/*.log")).read_text()
    cluster.set(status={})
    message = cluster.run("train --context lab --wait-s 0", 1)
    assert "has not started" in message and "kubectl --context=lab delete rayjobs.ray.io verl-rollyard-" in message


def test_logs_are_compared_on_the_steps_that_all_have(cluster):
    step = "step:{} - response_length/mean:np.float64(1e+02) - timing_s/gen:np.float64({}) - timing_s/gen_max:7\n"
    validation = "step:0 - val-core/openai/gsm8k/acc/mean@1:0.5\n"
    (cluster.folder / "a.log").write_text(validation + "".join(map(step.format, (1, 2, 3), (90, 10.0, 50))))
    (cluster.folder / "b.log").write_text("".join(map(step.format, (1, 2), (90, 5.0))))
    (cluster.folder / "c.log").write_text(step.format(1, 90))
    assert [line.split() for line in cluster.run("compare a.log b.log").splitlines()[1:]] == [
        ["a", "1", "10.0", "10.0", "10.0", "100", "1.00"],
        ["b", "1", "5.0", "5.0", "5.0", "100", "0.50"],
    ]
    assert "c.log has fewer than two steps" in cluster.run("compare a.log c.log", 1)
