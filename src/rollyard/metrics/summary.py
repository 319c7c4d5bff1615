"""The figures at the end of a run, gathered in one pass over its records."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from rollyard.store.records import Record

SHOWN_ERRORS = 5


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of these samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _percentile(counts: Counter[int], share: float) -> int:
    left = share * counts.total()
    for value in sorted(counts):
        if (left := left - counts[value]) <= 0:
            break
    return value


class Summary:
    """A sample passes with a reward of at least 1. Samples with an error count for nothing but the errors."""

    def __init__(self, seconds: float | None = None, new_tokens: int = 0) -> None:
        self._seconds, self._new_tokens = seconds, new_tokens
        self.samples = self.errors = self._rows = self._truncated = self._asked = self._cached = 0
        self._reward_sum = self._tool_s = 0.0
        self._calls: Counter[str] = Counter()
        self._groups: Counter[tuple[int, int]] = Counter()  # by scored samples and those that passed
        self._lengths: Counter[int] = Counter()
        self._faults: dict[str, tuple[str, int]] = {}

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Summary":
        summary = cls()
        for _ in summary.counting(records):
            pass
        return summary

    def counting(self, records: Iterable[Record]) -> Iterator[Record]:
        """Pass the records on. They must be in order."""
        last: Record | None = None
        length = scored = passed = 0
        for record in itertools.chain(records, [None]):
            if last and not (record and record.segment):
                self._count(last, length)
                length = 0
                scored += last.reward is not None
                passed += (last.reward or 0) >= 1
                if not record or record.row != last.row:
                    self._groups[scored, passed] += 1
                    scored = passed = 0
            if last := record:
                length += record.response_mask.count(1)
                for event in record.events:
                    if event.kind == "tool":
                        self._calls[event.outcome] += 1
                        self._tool_s += event.end - event.start
                    elif event.kind == "request" and event.cached_tokens is not None:
                        self._asked += event.prompt_tokens
                        self._cached += event.cached_tokens
                yield record

    def _count(self, record: Record, length: int) -> None:
        self.samples += 1
        if record.error:
            self.errors += 1
            kind = re.sub(r"\d+", "", record.error)[:200]
            if kind in self._faults or len(self._faults) < SHOWN_ERRORS:
                example, count = self._faults.get(kind, (record.error, 0))
                self._faults[kind] = example, count + 1
        else:
            self._lengths[length] += 1
            self._truncated += record.finish_reason != "stop"
            self._reward_sum += record.reward or 0

    def lines(self) -> list[str]:
        rows = {"samples": f"{self.samples:,} from {self._groups.total():,} prompts"}
        if self._seconds:
            rows["speed"] = f"{self._new_tokens / self._seconds:,.0f} tokens/s for {self._seconds:.1f} s"
        if scored := sum(size * count for (size, _), count in self._groups.items()):
            rows["reward"] = f"{self._reward_sum / scored:.4f}, the mean of {scored:,} samples"
            for k in sorted({1, max(size for size, _ in self._groups)}):
                groups = {key: count for key, count in self._groups.items() if key[0] >= k}
                chance = sum(pass_at(k, *key) * count for key, count in groups.items()) / sum(groups.values())
                rows[f"pass@{k}"] = f"{chance:.1%}"
        else:
            rows["reward"] = "none"
        if lengths := self._lengths:
            mean = sum(length * count for length, count in lengths.items()) / lengths.total()
            middle, high = _percentile(lengths, 0.5), _percentile(lengths, 0.95)
            rows["length"] = f"mean {mean:,.0f}, median {middle:,}, p95 {high:,}, longest {max(lengths):,} tokens"
            rows["truncated"] = f"{self._truncated:,} ({self._truncated / lengths.total():.1%})"
        if calls := self._calls.total():
            wrong, failed = self._calls["error"], self._calls["failed"]
            rows["tool calls"] = f"{calls:,}, mean {self._tool_s / calls:.2f} s; {wrong:,} wrong, {failed:,} failed"
        rows["cache hits"] = f"{self._cached / self._asked:.1%} of prompt tokens" if self._asked else "not reported"
        rows["errors"] = f"{self.errors:,}"
        faults = [f"  {count:,} like: {example[:400]}" for example, count in self._faults.values()]
        return [f"{name:<11} {text}" for name, text in rows.items()] + faults
