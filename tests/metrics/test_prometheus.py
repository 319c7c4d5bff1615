"""Prometheus, the dashboard, `Batch.metrics`, and a stream's batch in a report."""

import asyncio
import json
import re
import socket
import threading
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fake import rows
from rollyard import InputError, Sampling, Yard
from rollyard.report.overview import overview
from rollyard.report.run import read_run
from trainable import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    except OSError:
        return ""


def total(page, name):
    return sum(s.value for family in text_string_to_metric_families(page) for s in family.samples if s.name == name)


def test_a_stream_has_live_metrics_flat_figures_and_a_report_for_each_step(trainable, weights, tmp_path):
    pool, port = [trainable(), trainable()], free_port()
    settings = {
        "n": 2,
        "sampling": Sampling(max_tokens=20, ignore_eos=True),
        "reward": lambda metadata: metadata["id"] % 2,
    }
    with Yard([replica.url for replica in pool], metrics=port) as yard:
        for step, batch in enumerate(yard.stream(rows(12), groups_per_batch=4, max_staleness=1, **settings), 1):
            figures = batch.metrics
            yard.update_weights(weights(step))
        page = scrape(port)
        yard.save(batch, tmp_path / "step.parquet")
        with pytest.raises(InputError, match="cannot be served"):
            Yard([pool[0].url], metrics=f"127.0.0.1:{port}")
    names = ("generated_tokens_total", "samples_total", "reward_sum", "weights_version", "replicas")
    assert [total(page, f"rollyard_{name}") for name in names] == [24 * 20, 24, 12, 3, 2] and not scrape(port)
    dashboard = json.loads((Path(__file__).parents[2] / "deploy" / "grafana.json").read_text())
    assert set() < set(re.findall(r"rollyard_\w+", str(dashboard))) <= set(re.findall(r"# TYPE (\w+)", page))
    assert all(type(value) is float for value in figures.values())
    oldest = min(int(sample.segments[0].versions.min()) for sample in batch)
    expected = {"samples": 8, "version": 2, "length/max": 20, "no_signal_rate": 1, "staleness/max": 2 - oldest}
    assert {name: figures[f"rollout/{name}"] for name in expected} == expected
    saved = overview(read_run(tmp_path / "step.parquet", 1000))["figures"]
    assert (saved["samples"], saved["staleness"], saved["reward"]) == (8, 2 - oldest, figures["rollout/reward/mean"])


def test_run_serves_metrics_while_it_runs(fake, cli, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt_token_ids": [11, 12]}\n')
    scraped = threading.Event()

    async def hold_until_scraped(call):
        while call.sent and not scraped.is_set():  # the first token lets the scheduler start the siblings
            await asyncio.sleep(0.005)

    replica, port = fake(before=hold_until_scraped), free_port()
    process = cli.start("run", "in.jsonl", "-n", 3, "--engine", replica.url, "--out", "o.jsonl", "--metrics", port)
    try:
        wait_until(lambda: total(scrape(port), "rollyard_running_requests") == 3, limit_s=120)
    finally:
        scraped.set()
        output = process.communicate()
    assert process.returncode == 0, output
