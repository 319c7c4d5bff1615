"""This module runs a temporary etcd and kube-apiserver on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kube import Failure
from kube.kubectl import Kubectl, execute

PROGRAMS = ("etcd", "kube-apiserver", "kubectl")
PACKAGES = ("etcd", "kubernetes-server", "kubernetes-client")
CONTEXT = "throw-away"
START_TIMEOUT_S = 120


@contextlib.contextmanager
def temporary_cluster() -> Iterator[Kubectl]:
    with tempfile.TemporaryDirectory(prefix="rollyard-check-") as name, contextlib.ExitStack() as stack:
        folder, token = Path(name), secrets.token_hex(16)
        _install(folder / "programs")
        etcd_port, peer_port, server = _free_ports(3)
        key, tokens = folder / "accounts.key", folder / "tokens.csv"
        execute("openssl", "genrsa", "-out", str(key), "2048")
        tokens.write_text(f"{token},check,check,system:masters\n")
        etcd = {
            "data-dir": folder / "etcd",
            "listen-client-urls": f"http://127.0.0.1:{etcd_port}",
            "advertise-client-urls": f"http://127.0.0.1:{etcd_port}",
            "listen-peer-urls": f"http://127.0.0.1:{peer_port}",
        }
        apiserver = {
            "etcd-servers": f"http://127.0.0.1:{etcd_port}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # the others refuse a loopback address
            "secure-port": server,
            "cert-dir": folder,
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-cluster-ip-range": "10.0.0.0/24",
            "service-account-issuer": CONTEXT,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "disable-admission-plugins": "ServiceAccount",  # no controller is there to make the default one
        }
        processes = {
            program: stack.enter_context(_run_server(program, flags, folder))
            for program, flags in (("etcd", etcd), ("kube-apiserver", apiserver))
        }
        kubectl = _client(folder, server, token)
        _wait_until_ready(kubectl, processes, folder)
        yield kubectl


def _install(prefix: Path) -> None:
    if not (missing := [program for program in PROGRAMS if not shutil.which(program)]):
        return
    if not shutil.which("micromamba"):
        raise Failure(f"the check needs {', '.join(missing)} on the PATH, or micromamba to fetch them")
    print(f"Fetching {', '.join(PACKAGES)} from conda-forge")
    execute(
        "micromamba", "create", "-y", "-q", "-p", str(prefix), "--override-channels", "-c", "conda-forge", *PACKAGES
    )
    os.environ["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def _run_server(program: str, flags: dict[str, object], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    argv = [program, *(f"--{flag}={value}" for flag, value in flags.items())]
    env = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}  # a real etcd's settings
    with (
        (folder / f"{program}.log").open("w") as log,
        subprocess.Popen(argv, stdout=log, stderr=log, env=env) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def _client(folder: Path, port: int, token: str) -> Kubectl:
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": CONTEXT, "cluster": cluster}],
        "users": [{"name": CONTEXT, "user": {"token": token}}],
        "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": CONTEXT}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    return Kubectl(CONTEXT, "default", [f"--kubeconfig={folder / 'kubeconfig'}", f"--cache-dir={folder / 'cache'}"])


def _wait_until_ready(kubectl: Kubectl, processes: dict[str, subprocess.Popen[bytes]], folder: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while True:
        with contextlib.suppress(Failure):
            kubectl("get", "--raw=/readyz", "--request-timeout=5s")
            kubectl("get", "namespace", "default")
            return
        ended = [program for program, process in processes.items() if process.poll() is not None]
        if ended or time.monotonic() > deadline:
            program = ended[0] if ended else "kube-apiserver"
            raise Failure(f"{program} did not start:\n{(folder / f'{program}.log').read_text()[-2000:]}")
        time.sleep(0.5)
