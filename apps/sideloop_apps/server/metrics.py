"""The handle's counters, and the server's latencies, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import sideloop

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    """With a registry of its own, so that several apps can live in one process."""

    def __init__(self, handle: sideloop.Handle) -> None:
        self._handle, self._registry = handle, CollectorRegistry()
        self._registry.register(self)
        self._ends = Counter("sideloop_completions", "Ended, by reason.", ["finish_reason"], registry=self._registry)
        self._first, self._later = (
            Histogram(f"sideloop_{name}_seconds", name.replace("_", " "), buckets=_SECONDS, registry=self._registry)
            for name in ("time_to_first_token", "time_per_output_token")
        )

    def collect(self) -> Iterator[Metric]:
        stats = self._handle.stats()
        yield GaugeMetricFamily("sideloop_num_requests_running", "Requests that hold cache blocks.", stats.running)
        yield GaugeMetricFamily("sideloop_num_requests_waiting", "Requests in the queue.", stats.waiting)
        yield GaugeMetricFamily(
            "sideloop_kv_cache_usage_ratio", "Blocks in use.", stats.used_blocks / stats.total_blocks
        )
        yield CounterMetricFamily("sideloop_prompt_tokens", "Prompt tokens submitted.", stats.prompt_tokens)
        yield CounterMetricFamily("sideloop_cached_tokens", "Prompt tokens from the prefix cache.", stats.cached_tokens)
        yield CounterMetricFamily("sideloop_generation_tokens", "Tokens generated.", stats.generated_tokens)

    def observe(self, output: sideloop.RequestOutput) -> None:
        for completion in output.outputs:
            self._ends.labels(completion.finish_reason).inc()
        if output.metrics.time_to_first_token is not None:
            self._first.observe(output.metrics.time_to_first_token)
        if output.metrics.tokens_per_second:
            self._later.observe(1 / output.metrics.tokens_per_second)

    def render(self) -> bytes:
        return generate_latest(self._registry)
