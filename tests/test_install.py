import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(way, tmp_path, fake):
    def run(*words):
        return subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (source,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", source)
    (tmp_path / "in.jsonl").write_text("[11, 12]\n")
    (tmp_path / "r.py").write_text("def f(metadata): return 0.25")
    job = ["in.jsonl", "--engine", fake().url, "--reward", "r.py:f", "--out", "out.parquet"]
    assert "0.2500" in run("env/bin/rollyard", "run", *job)
