"""Prometheus metrics, under the names that vLLM's dashboards and routers ask for."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.runtime.request import Delta, Request
from engine.scheduling.scheduler import Scheduler

_LABEL = "model_name"
_SECONDS = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)
]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model_name: str, scheduler: Scheduler, prefix_caching: bool) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_SchedulerState(model_name, scheduler))
        ProcessCollector(registry=registry)

        def counter(name: str, help: str) -> Counter:
            return Counter(f"vllm:{name}", help, [_LABEL], registry=registry).labels(model_name)

        def histogram(name: str, help: str) -> Histogram:
            buckets = _TOKENS if name.endswith("tokens") else _SECONDS
            family = Histogram(f"vllm:{name}", help, [_LABEL], registry=registry, buckets=buckets)
            return family.labels(model_name)

        self.prefix_caching = prefix_caching
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens taken in.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.first_token = histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "One output to the next.")
        self.latency = histogram("e2e_request_latency_seconds", "Arrival to last token.")
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.")
        self.output_length = histogram("request_generation_tokens", "Tokens in a finished choice.")
        finished = Counter(
            "vllm:request_success",
            "Choices finished.",
            [_LABEL, "finished_reason"],
            registry=registry,
        )
        self.finished = {why: finished.labels(model_name, why) for why in ("stop", "length")}


class Recorder:
    """Counts the updates of one HTTP request."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics, self._arrival = metrics, arrival
        self._started: set[Request] = set()
        self._latest: dict[tuple[Request, int], float] = {}

    def record(self, request: Request, update: Delta) -> None:
        metrics, output, now = self._metrics, request.output, time.monotonic()
        if request not in self._started:
            self._started.add(request)
            metrics.prompt_tokens.inc(len(output.prompt_token_ids))
            metrics.prompt_length.observe(len(output.prompt_token_ids))
            if metrics.prefix_caching:
                metrics.cache_queries.inc(len(output.prompt_token_ids))
                metrics.cache_hits.inc(output.num_cached_tokens)
        if (latest := self._latest.get((request, update.index))) is None:
            metrics.first_token.observe(now - self._arrival)
        else:
            metrics.between_tokens.observe(now - latest)
        self._latest[request, update.index] = now
        metrics.generation_tokens.inc(len(update.token_ids))
        if update.finish_reason:
            metrics.finished[update.finish_reason].inc()
            metrics.latency.observe(now - self._arrival)
            metrics.output_length.observe(len(output.outputs[update.index].token_ids))


class _SchedulerState(Collector):
    """Read when scraped, so that a step pays nothing for it."""

    def __init__(self, model_name: str, scheduler: Scheduler) -> None:
        self._model_name, self._scheduler = model_name, scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler, gauge, counter = self._scheduler, GaugeMetricFamily, CounterMetricFamily
        usage = scheduler.cache.usage
        for kind, name, help, value in (
            (gauge, "num_requests_running", "Sequences that run.", len(scheduler.running)),
            (gauge, "num_requests_waiting", "Sequences that wait.", len(scheduler.waiting)),
            (gauge, "kv_cache_usage_perc", "The cache's fullest part, from 0 to 1.", usage),
            (counter, "num_preemptions", "Sequences preempted.", scheduler.preemptions),
        ):
            family = kind(f"vllm:{name}", help, labels=[_LABEL])
            family.add_metric([self._model_name], value)
            yield family
