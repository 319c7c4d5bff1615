"""A yard's figures for Prometheus."""

from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from rollyard.errors import InputError
from rollyard.fleet.health import Health
from rollyard.fleet.stats import FleetStats
from rollyard.metrics.counters import Counters

if TYPE_CHECKING:
    from aiohttp import web

Source = Callable[[], Awaitable[tuple[Counters, FleetStats | None]]]
_Family = tuple[str, str, tuple[str, ...], dict[tuple[Any, ...], float | None]]  # name, help, labels, values


def address_of(given: int | str) -> tuple[str, int]:
    host, _, port = str(given).rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise InputError(f"metrics are served at a PORT or HOST:PORT, not at {given!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


class Exporter:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._runner: web.ServerRunner | None = None

    async def start(self, host: str, port: int) -> None:
        from aiohttp import web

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


async def page(source: Source) -> "web.Response":
    from aiohttp import web
    from prometheus_client import generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    counters, figures = await source()

    class Snapshot:
        def collect(self) -> Iterator[Any]:
            for name, text, labels, values in [*_of_samples(counters), *(_of_fleet(figures) if figures else ())]:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"rollyard_{name}", text, labels=labels)
                for key, value in values.items():
                    if value is not None:
                        family.add_metric(list(map(str, key)), value)
                yield family

    return web.Response(body=generate_latest(Snapshot()), headers={"Content-Type": "text/plain; version=0.0.4"})


def _of_samples(counters: Counters) -> list[_Family]:
    samples: dict[Any, Any] = {(why,): counters.samples[why] for why in ("stop", "length", "error", *counters.samples)}
    return [
        ("samples_total", "Finished samples, by why they ended.", ("finish",), samples),
        ("rewards_total", "Samples with a reward.", (), {(): counters.rewards}),
        ("reward_sum", "The sum of their rewards, which can fall.", (), {(): counters.reward_sum}),
        ("tool_calls_total", "Of finished samples.", ("outcome",), {(k,): n for k, n in counters.tool_calls.items()}),
        ("tool_seconds_total", "The time that those took.", (), {(): counters.tool_s}),
        ("gateway_answers_total", "By route and status.", ("route", "status"), dict(counters.answers.items())),
        ("gateway_open_episodes", "Begun and not finished.", (), {(): counters.open_episodes}),
    ]


def _of_fleet(figures: FleetStats) -> list[_Family]:
    replicas, states = figures.replicas, [state.value for state in Health if state is not Health.LEFT]

    def each(name: str, text: str, read: Callable[[Any], float | None]) -> _Family:
        return name, text, ("replica",), {(replica.name,): read(replica) for replica in replicas}

    outcomes: dict[Any, Any] = {(r.name, outcome): n for r in replicas for outcome, n in r.counts.outcomes.items()}
    in_state: dict[Any, Any] = {(state,): sum(r.health == state for r in replicas) for state in states}
    return [
        ("weights_version", "Of the weights that the pool serves.", (), {(): figures.version}),
        ("waiting_requests", "That the schedule holds back.", (), {(): figures.waiting}),
        ("replicas", "In each state.", ("state",), in_state),
        ("replica_state", "1 for its state.", ("replica", "state"), {(r.name, r.health): 1 for r in replicas}),
        ("requests_total", "That have ended, by how.", ("replica", "outcome"), outcomes),
        each("running_requests", "Of ours.", lambda r: r.requests),
        each("kv_used_ratio", "Of its KV cache, as it reports while it has requests of ours.", lambda r: r.kv_used),
        each("generated_tokens_total", "As they arrive.", lambda r: r.tokens),
        each("prompt_tokens_total", "Of requests that reported their cache hits.", lambda r: r.counts.prompt_tokens),
        each("cached_tokens_total", "Of those, the ones that were cached.", lambda r: r.counts.cached_tokens),
        each("queued_seconds_total", "That its requests waited with us.", lambda r: r.counts.queued_s),
        each("paused_seconds_total", "For new weights.", lambda r: r.counts.paused_s),
    ]
