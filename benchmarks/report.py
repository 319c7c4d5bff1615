"""Measure the size of a report of 100,000 samples, and how long Chromium takes to open it. Usage: report.py FOLDER"""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from rollyard import Sample, Segment
from rollyard.store.output import write_output
from rollyard.store.records import flatten
from rollyard.types import Event

MODEL, ROWS, N, REPLICAS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12_500, 8, 64


def samples() -> Iterator[Sample]:
    """Yield samples of random ids and logprobs, which compress worse than any text."""
    rng = np.random.default_rng(0)
    for row in range(ROWS):
        prompt = rng.integers(100, 49_000, 200, np.int32)
        for number in range(N):
            size, start = int(rng.lognormal(5.3, 0.7)) + 1, 1.8e9 + row / 100
            event = Event(
                kind="request",
                replica=f"gpu{row % REPLICAS}",
                queued=start - 1,
                start=start,
                end=start + size / 50,
                prompt_tokens=len(prompt),
                tokens=size,
                cached_tokens=192 if number else 0,
                outcome="stop",
            )
            segment = Segment(
                prompt_ids=prompt,
                response_ids=rng.integers(100, 49_000, size, np.int32),
                response_mask=np.ones(size, np.int8),
                logprobs=-rng.exponential(1, size).astype(np.float32),
                versions=np.zeros(size, np.int32),
                turns=1,
                events=[event],
            )
            yield Sample(row, number, [segment], finish_reason="stop", metadata={"id": row}, reward=rng.random())


if __name__ == "__main__":
    out, page = Path(sys.argv[1], "large.parquet"), Path(sys.argv[1], "large.html").absolute()
    write_output(out, (record for sample in samples() for record in flatten(sample)), {"settings": {"model": MODEL}})
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "rollyard", "report", out], check=True)
    print(f"{page.stat().st_size / 1e6:.1f} MB, written in {time.monotonic() - began:.0f} s")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for _ in range(3):
            tab, began = browser.new_page(), time.monotonic()
            tab.goto(page.as_uri())
            tab.wait_for_selector("body[data-ready]")
            print(f"open, with its viewer, in {time.monotonic() - began:.2f} s")
            tab.close()
