"""Runs a program that starts Ray. Ray asks a cloud's metadata address unless its home says that it is in no cloud."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DEDUP_LOGS": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONUNBUFFERED": "1",
}
# Only loopback, and no process outlives the program.
WALLS = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc", "--die-with-parent"]


def run_isolated(*words, env=None, paths=(), **options):
    """`words` follow `python`. Within bubblewrap, if that works here."""
    walled = shutil.which("bwrap") and not subprocess.run([*WALLS, "true"], capture_output=True).returncode
    with tempfile.TemporaryDirectory(prefix="ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": os.pathsep.join(map(str, [HERE, HERE.parent, *paths]))}
        plain = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        command = [*(WALLS if walled else ()), sys.executable, *map(str, words)]
        return subprocess.run(command, env=plain | ENV | own | (env or {}), text=True, **options)
