"""A bar on a terminal, and a plain line now and then anywhere else."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

LINE_S = 10.0


class Progress:
    def __init__(self, done_before: int, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._before, self._began = done_before, time.monotonic()
        self._recent = deque([(self._began, 0)], maxlen=20)
        self._due = self._began
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich import console, progress

            columns = progress.SpinnerColumn(), progress.BarColumn(20), progress.TextColumn("{task.description}")
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, auto_refresh=False
            )
            self._task = self._bar.add_task("starting", total=None)
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, done: int, total: int | None, tokens: int, errors: int) -> None:
        now, (then, tokens_then) = time.monotonic(), self._recent[0]
        self._recent.append((now, tokens))
        parts = [f"{done:,}/{total:,} samples" if total else f"{done:,} samples"]
        parts.append(f"{(tokens - tokens_then) / (now - then):,.0f} tokens/s")
        if total and tokens:
            # Counting unfinished samples' tokens too keeps the short ones, which end first, from setting the mean.
            mean = min(tokens / max(done - self._before, 1e-9), self._max_tokens)
            left_s = max((total - self._before) * mean - tokens, 0) * (now - self._began) / tokens
            parts.append(f"{timedelta(seconds=round(left_s))} left")
        if errors:
            parts.append(f"{errors:,} failed")
        if self._bar:
            self._bar.update(self._task, completed=done, total=total, description="  ".join(parts), refresh=True)
        elif now >= self._due:
            self._due = now + LINE_S
            print(", ".join(parts), file=sys.stderr, flush=True)
