"""The progress display of a run."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rollyard.fleet.replica import FleetStats, ReplicaStats

LINE_INTERVAL_S = 10.0
SHOWN_REPLICAS = 16


class Progress:
    """On a terminal, a progress bar with a line for each replica. Elsewhere, a plain line every few seconds."""

    def __init__(self, done_before: int, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self._done_before, self._started = done_before, time.monotonic()
        self._recent = deque([(self._started, 0, dict[str, int]())], maxlen=20)  # time, tokens, tokens by replica
        self._next_line_at = self._started
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich import console, live, progress

            columns = progress.SpinnerColumn(), progress.BarColumn(20), progress.TextColumn("{task.description}")
            self._bar = progress.Progress(*columns, console=(screen := console.Console(stderr=True)))
            self._task = self._bar.add_task("starting", total=None)
            self._live = live.Live(self._bar, console=screen, transient=True, auto_refresh=False)
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._live.stop()

    def update(self, done: int, total: int | None, stats: FleetStats, errors: int) -> None:
        now, tokens = time.monotonic(), stats.tokens
        then, tokens_then, by_replica = self._recent[0]
        self._recent.append((now, tokens, {replica.name: replica.tokens for replica in stats.replicas}))
        parts = [f"{done:,}/{total:,} samples" if total else f"{done:,} samples"]
        parts.append(f"{(tokens - tokens_then) / (now - then):,.0f} tokens/s")
        if total and tokens and self._max_tokens:
            # Counting unfinished samples' tokens too keeps the short ones, which end first, from setting the mean.
            mean = min(tokens / max(done - self._done_before, 1e-9), self._max_tokens)
            left_s = max((total - self._done_before) * mean - tokens, 0) * (now - self._started) / tokens
            parts.append(f"{timedelta(seconds=round(left_s))} left")
        if errors:
            parts.append(f"{errors:,} failed")
        if self._bar:
            self._bar.update(self._task, completed=done, total=total, description="  ".join(parts))
            rates = {r.name: max(r.tokens - by_replica.get(r.name, 0), 0) / (now - then) for r in stats.replicas}
            self._live.update(_with_replicas(self._bar, stats.replicas, rates), refresh=True)
        elif now >= self._next_line_at:
            self._next_line_at = now + LINE_INTERVAL_S
            print(", ".join(parts), file=sys.stderr, flush=True)


def _with_replicas(bar: Any, replicas: list[ReplicaStats], rates: dict[str, float]) -> Any:
    """Put a table of replicas under the bar. If they do not all fit, the unhealthy ones come first."""
    from rich import console, table, text

    words, numbers = [table.Column(no_wrap=True) for _ in range(2)], [table.Column(justify="right") for _ in range(4)]
    lines = table.Table.grid(*words, *numbers, padding=(0, 2))
    shown = replicas if len(replicas) <= SHOWN_REPLICAS else sorted(replicas, key=lambda r: r.health == "healthy")
    for r in shown[:SHOWN_REPLICAS]:
        kv = "" if r.kv_used is None else f"KV {r.kv_used:.0%}"
        hits = f"{r.counts.cached_tokens / r.counts.prompt_tokens:.0%} cached" if r.counts.prompt_tokens else ""
        cells = [r.name, r.health, f"{r.requests:,} running", f"{rates[r.name]:,.0f} tokens/s", kv, hits]
        lines.add_row(*map(text.Text, cells), style="" if r.health == "healthy" else "yellow")
    if len(replicas) > SHOWN_REPLICAS:
        lines.add_row(f"and {len(replicas) - SHOWN_REPLICAS:,} more")
    return console.Group(bar, lines)
