"""What /metrics reports, in Prometheus' format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from hybrid_moe.engine.scheduler import Scheduler

_PREFIX = "hybrid_moe_"


class _Engine(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler, layers = self._scheduler, self._scheduler.runner.stats()["layers"].values()
        hits, misses, seconds = (sum(layer[key] for layer in layers) for key in ("hits", "misses", "cpu_seconds"))
        gauges = [
            ("requests_running", "Answers in the batch", len(scheduler.running)),
            ("requests_waiting", "Answers in the queue", len(scheduler.waiting)),
            ("kv_cache_usage", "The share of pages in use", 1 - scheduler.pages.available / scheduler.runner.pages),
            ("expert_hit_rate", "The share of decode picks that the GPU has served", hits / max(1, hits + misses)),
        ]
        counters = [
            ("expert_hits", "Decode picks of GPU experts", hits),
            ("expert_misses", "Decode picks of CPU experts", misses),
            ("cpu_expert_seconds", "Decode time in CPU experts, nearly all of which the GPU waits", seconds),
            ("preemptions", "Answers that gave way for want of KV cache", scheduler.preemptions),
        ]
        yield from (GaugeMetricFamily(_PREFIX + name, text, value) for name, text, value in gauges)
        yield from (CounterMetricFamily(_PREFIX + name, text, value) for name, text, value in counters)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_Engine(scheduler))
        ProcessCollector(registry=registry)
        self.generated, self._prompt, self._cached = (
            Counter(f"{_PREFIX}{kind}_tokens", f"{kind.title()} tokens", registry=registry)
            for kind in ("generated", "prompt", "cached")
        )
        self._waits, self._speeds = (
            Histogram(_PREFIX + name, text, buckets=[least * 2**i for i in range(13)], registry=registry)
            for name, text, least in (
                ("time_to_first_token_seconds", "From the queue to an answer's first token", 0.025),
                ("tokens_per_second", "Of one answer, after its first token", 0.25),
            )
        )

    def started(self, seconds: float, prompt: int, cached: int) -> None:
        self._waits.observe(seconds)
        self._prompt.inc(prompt)
        self._cached.inc(cached)

    def finished(self, tokens: int, seconds: float) -> None:
        if tokens > 1 and seconds > 0:
            self._speeds.observe((tokens - 1) / seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
