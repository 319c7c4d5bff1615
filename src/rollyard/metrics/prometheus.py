"""A yard's metrics in Prometheus's text format."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from aiohttp import web

from rollyard.errors import InputError
from rollyard.fleet.health import Health
from rollyard.fleet.stats import FleetStats, ReplicaStats
from rollyard.metrics.counters import Counters

Source = Callable[[], Awaitable[tuple[Counters, FleetStats | None]]]


def address_of(given: int | str) -> tuple[str, int]:
    host, _, port = str(given).rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise InputError(f"metrics are served at a PORT or HOST:PORT, not at {given!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


class Exporter:
    """An HTTP server that answers every path with the metrics page."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._runner: web.ServerRunner | None = None

    async def start(self, host: str, port: int) -> None:
        self._runner = web.ServerRunner(web.Server(lambda _: page(self._source), access_log=None), shutdown_timeout=0.1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port).start()
        except OSError as error:
            raise InputError(f"metrics cannot be served on {host}:{port}: {error}") from error

    async def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()


async def page(source: Source) -> web.Response:
    from prometheus_client import generate_latest  # most runs serve no metrics, and need not load it

    counters, fleet = await source()
    families = [*_sample_metrics(counters), *(_fleet_metrics(fleet) if fleet else ())]
    collector: Any = SimpleNamespace(collect=lambda: families)
    return web.Response(body=generate_latest(collector), headers={"Content-Type": "text/plain; version=0.0.4"})


def _metric(name: str, help: str, values: Mapping[Any, float | None] | float | None, *labels: str) -> Any:
    """Build a metric family. With labels, `values` is keyed by the label's value, or by a tuple of several."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"rollyard_{name}", help, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        if value is not None:
            family.add_metric(list(map(str, key)) if isinstance(key, tuple) else [key], value)
    return family


def _sample_metrics(counters: Counters) -> Iterator[Any]:
    samples = {"stop": 0, "length": 0, "error": 0, **counters.samples}
    yield _metric("samples_total", "Finished samples.", samples, "finish")
    yield _metric("rewards_total", "Finished samples with a reward.", counters.rewards)
    yield _metric("reward_sum", "The sum of all rewards. It can fall.", counters.reward_sum)
    yield _metric("tool_calls_total", "Tool calls of finished samples.", counters.tool_calls, "outcome")
    yield _metric("tool_seconds_total", "Time in the tool calls of finished samples.", counters.tool_s)
    yield _metric("gateway_answers_total", "Responses of the gateway.", counters.answers, "route", "status")
    yield _metric("gateway_open_episodes", "Episodes that have begun and not finished.", counters.open_episodes)


def _fleet_metrics(fleet: FleetStats) -> Iterator[Any]:
    def by_replica(name: str, help: str, read: Callable[[ReplicaStats], float | None]) -> Any:
        return _metric(name, help, {replica.name: read(replica) for replica in fleet.replicas}, "replica")

    states = {(replica.name, replica.health): 1 for replica in fleet.replicas}
    in_state = {s.value: sum(r.health == s.value for r in fleet.replicas) for s in Health if s is not Health.LEFT}
    outcomes = {(r.name, outcome): count for r in fleet.replicas for outcome, count in r.counts.outcomes.items()}
    yield _metric("weights_version", "The weight version that the pool serves.", fleet.version)
    yield _metric("waiting_requests", "Requests that the scheduler holds back.", fleet.waiting)
    yield _metric("replicas", "Replicas in each state.", in_state, "state")
    yield _metric("replica_state", "1 for the state that a replica is in.", states, "replica", "state")
    yield _metric("requests_total", "Requests that have ended.", outcomes, "replica", "outcome")
    yield by_replica("running_requests", "This yard's requests in flight.", lambda r: r.requests)
    yield by_replica("kv_used_ratio", "KV cache use, while it runs this yard's requests.", lambda r: r.kv_used)
    yield by_replica("generated_tokens_total", "Generated tokens, counted as they arrive.", lambda r: r.tokens)
    yield by_replica("prompt_tokens_total", "Prompt tokens whose cache use is known.", lambda r: r.counts.prompt_tokens)
    yield by_replica("cached_tokens_total", "Prompt tokens that were cached.", lambda r: r.counts.cached_tokens)
    yield by_replica("queued_seconds_total", "Time that requests waited in the yard.", lambda r: r.counts.queued_s)
    yield by_replica("paused_seconds_total", "Time paused for weight updates.", lambda r: r.counts.paused_s)
