"""The statistics behind `Batch.metrics`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollyard.types import Group

_STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    "mean": np.mean,
    "std": np.std,
    "min": np.min,
    "max": np.max,
    "p50": np.median,
    "p95": lambda values: np.percentile(values, 95),
}


def batch_metrics(groups: list[Group], version: int) -> dict[str, float]:
    """Compute the metrics that are defined for this batch. A failed sample counts only for errors and timings."""
    samples = [sample for group in groups for sample in group.samples]
    succeeded = [sample for sample in samples if not sample.error]
    segments = [segment for sample in succeeded for segment in sample.segments]
    events = [event for sample in samples for segment in sample.segments for event in segment.events]
    requests = [event for event in events if event.kind == "request"]
    uses = [use for sample in samples for use in sample.tool_calls]
    rewards = [[s.reward for s in group.samples if s.reward is not None] for group in groups]
    metrics: dict[str, float] = {"samples": len(samples), "groups": len(groups), "version": version}

    def add(name: str, values: Sequence[float] | np.ndarray, *kinds: str) -> None:
        for kind in kinds if len(values) else ():
            metrics[f"{name}/{kind}" if len(kinds) > 1 else name] = _STATISTICS[kind](np.asarray(values, float))

    add("error_rate", [sample.error is not None for sample in samples], "mean")
    add("truncated_rate", [sample.finish_reason != "stop" for sample in succeeded], "mean")
    add("no_signal_rate", [len(set(group)) == 1 for group in rewards if len(group) > 1], "mean")
    add("reward", [reward for group in rewards for reward in group], "mean", "std", "min", "max")
    add("length", [sample.generated_tokens for sample in succeeded], "mean", "p50", "p95", "max")
    add("turns", [sum(segment.turns for segment in sample.segments) for sample in succeeded], "mean", "max")
    if segments:
        sampled = np.concatenate([segment.response_mask for segment in segments]) == 1
        add("logprob", np.concatenate([segment.logprobs for segment in segments])[sampled], "mean", "min")
        add("staleness", version - np.concatenate([s.versions for s in segments])[sampled], "mean", "max")
    add("queued_s", [event.start - event.queued for event in requests], "mean", "max")
    add("tool_s", [use.seconds for use in uses], "mean", "max")
    add("tool_error_rate", [use.outcome in ("error", "failed") for use in uses], "mean")
    if reported := [event for event in requests if event.cached_tokens is not None]:
        metrics["cache_hit_rate"] = sum(e.cached_tokens or 0 for e in reported) / sum(e.prompt_tokens for e in reported)
    if requests:
        metrics["seconds"] = seconds = max(event.end for event in events) - min(event.queued for event in events)
        metrics["tokens_per_s"] = sum(event.tokens for event in requests) / max(seconds, 1e-6)
        metrics["moves"] = sum(event.outcome == "recalled" for event in requests)
        metrics["retries"] = sum(event.outcome in ("broken", "abort") for event in requests)
    return {f"rollout/{name}": float(value) for name, value in metrics.items()}
