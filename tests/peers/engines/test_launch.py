"""`rollyard up` starts the real engine that PEER names, and `run` uses it."""

import json
import os
import signal

import psutil
import pytest

import servers
import tiny
from rollyard import Sampling, Yard
from rollyard.store.output import read_records
from rollyard.types import Segment
from trainable import wait_until
from updating import load, nudged, serves

PEER = os.environ["PEER"]
pytestmark = pytest.mark.timeout(1200)


def test_up_starts_it_with_all_that_rl_needs_and_leaves_nothing_when_killed(cli, folder, tmp_path):
    settings = {name: value for name, value in servers.CPU[PEER].items() if "executor" not in name}
    options = [f"--engine-option={name}={json.dumps(value)}" for name, value in settings.items()]
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
    up = cli.start(
        "up", "--model", folder, "--backend", PEER, "--replicas", 2, "--endpoints", "pool", *options, env=env
    )
    try:
        assert up.stdout.readline().startswith("http://"), up.stderr.read()
        report = cli("doctor", "--engine", "file:pool")
        assert "start it with" not in report and "A run can go ahead" in report
        (tmp_path / "in.txt").write_text("What is 2 + 3?\nName a fruit.\n")
        flags = ["--model", folder, "-n", 4, "--max-tokens", 16, "--temperature", 0.7]
        cli("run", "in.txt", "--engine", "file:pool", "--out", "out.parquet", *flags)
        records, names = list(read_records(tmp_path / "out.parquet")), list(Segment.__dataclass_fields__)[:5]
        gap = tiny.worst_gap(folder, [Segment(*map(record.array, names)) for record in records], 0.7)
        assert gap < 1e-3 and len({event.replica for record in records for event in record.events}) == 2
        with Yard([f"file:{tmp_path}/pool"], model=folder) as yard:
            assert not yard.update_weights(new := nudged(load(folder))).missed and serves(yard, new)
            assert not any(sample.error for sample in yard.generate(["a"], sampling=Sampling(max_tokens=2)))
        started = psutil.Process(up.pid).children(recursive=True)
    finally:
        up.send_signal(signal.SIGKILL)
        said = up.communicate()[1]
    wait_until(
        lambda: not [p for p in psutil.process_iter(["status"]) if p in started and p.info["status"] != "zombie"]
    )
    print(f"{PEER}: within {gap:.1e}; all {len(started)} processes ended\n{said}")
