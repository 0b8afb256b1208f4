"""Prometheus metrics, under the names that vLLM's dashboards and routers ask for."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine._settings import Settings
from engine.runtime.loop import StepLoop
from engine.runtime.request import Delta, Request

Labels = dict[str, str]

_SECONDS = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)
]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model_name: str, replicas: Sequence[StepLoop], settings: Settings) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = [{"model_name": model_name} for _ in replicas]
        if len(replicas) > 1:
            labels = [{**own, "engine": str(index)} for index, own in enumerate(labels)]
        registry.register(_SchedulerState(replicas, labels))
        families: dict[str, Any] = {}
        self.replicas = [
            _ReplicaMetrics(_SeriesFactory(registry, families, own), replica, settings)
            for replica, own in zip(replicas, labels, strict=True)
        ]
        # vLLM has all but `code`.
        http_labels = ["handler", "method", "status", "code"]
        self._responses = Counter("http_requests", "Requests.", http_labels, registry=registry)

    def count_response(self, route: str, method: str, code: int) -> None:
        """Neither `route` nor `method` may be text that a client has made up."""
        self._responses.labels(route, method, f"{code // 100}xx", code).inc()


@dataclass(frozen=True)
class _SeriesFactory:
    """Makes one replica's series, in families that all replicas share."""

    registry: CollectorRegistry
    families: dict[str, Any]
    labels: Labels

    def counter(self, name: str, help: str, **labels: object) -> Counter:
        series: Counter = self._series(Counter, name, help, labels)
        return series

    def gauge(self, name: str, help: str, **labels: object) -> Gauge:
        series: Gauge = self._series(Gauge, name, help, labels)
        return series

    def histogram(self, name: str, help: str) -> Histogram:
        buckets = _TOKENS if name.endswith("tokens") else _SECONDS
        series: Histogram = self._series(Histogram, name, help, {}, buckets=buckets)
        return series

    def _series(self, kind: Any, name: str, help: str, more: dict[str, object], **rest: Any) -> Any:
        labels = {**self.labels, **more}
        if name not in self.families:
            self.families[name] = kind(f"vllm:{name}", help, labels, registry=self.registry, **rest)
        return self.families[name].labels(**labels)


class _ReplicaMetrics:
    def __init__(self, make: _SeriesFactory, replica: StepLoop, settings: Settings) -> None:
        counter, histogram, cache = make.counter, make.histogram, replica.scheduler.cache
        make.gauge("engine_up", "1 until the engine fails.").set_function(lambda: not replica.death)
        make.gauge(
            "cache_config_info",
            "The KV cache's settings, as labels.",
            block_size=cache.block_size,
            num_gpu_blocks=cache.groups[0].pool.capacity,
            cache_dtype=settings.kv_cache_dtype,
            enable_prefix_caching=settings.enable_prefix_caching,
            gpu_memory_utilization=settings.gpu_memory_utilization,
        ).set(1)

        self.prefix_caching = settings.enable_prefix_caching
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens processed.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.finished = {
            reason: counter("request_success", "Choices finished.", finished_reason=reason)
            for reason in ("stop", "length")
        }
        self.aborted = counter("request_aborted", "Choices whose client disconnected.")
        self.failed = counter("request_failed", "Choices that ended with an error.")

        self.first_token = histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "One output to the next.")
        self.latency = histogram("e2e_request_latency_seconds", "Arrival to last token.")
        self.queue_time = histogram("request_queue_time_seconds", "Submission to first step.")
        self.prefill_time = histogram("request_prefill_time_seconds", "First step to first token.")
        self.decode_time = histogram("request_decode_time_seconds", "First token to last.")
        self.inference_time = histogram("request_inference_time_seconds", "Prefill and decode.")
        self.time_per_token = histogram(
            "request_time_per_output_token_seconds", "Decode time for each token after the first."
        )
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.")
        self.output_length = histogram("request_generation_tokens", "Tokens in a finished choice.")
        self.longest_output = histogram(
            "request_max_num_generation_tokens", "Tokens in a prompt's longest choice."
        )


@dataclass(slots=True)
class _ChoiceTimes:
    """A running choice's timestamps."""

    metrics: _ReplicaMetrics
    scheduled: float
    first: float
    latest: float


class Recorder:
    """Counts the updates of one HTTP request. Make it when the request is submitted.

    Replicas call `record` from their own threads, but one request's updates all come from one.
    """

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics, self._arrival, self._submitted = metrics, arrival, time.monotonic()
        self._running: dict[tuple[Request, int], _ChoiceTimes] = {}
        self._unfinished: dict[Request, int] = {}

    def record(self, request: Request, update: Delta) -> None:
        now = time.monotonic()
        if (choice := self._running.get((request, update.index))) is None:
            choice = self._running[request, update.index] = self._start(request, update.index, now)
        else:
            choice.metrics.between_tokens.observe(now - choice.latest)
            choice.latest = now
        choice.metrics.generation_tokens.inc(len(update.token_ids))
        if update.finish_reason:
            choice.metrics.finished[update.finish_reason].inc()
            self._finish(request, update.index, choice)

    def record_unfinished(self, requests: Iterable[Request], *, failed: bool) -> None:
        for request in requests:
            metrics = self._metrics.replicas[request.replica]
            count = sum(not output.finished() for output in request.output.outputs)
            (metrics.failed if failed else metrics.aborted).inc(count)

    def _start(self, request: Request, index: int, now: float) -> _ChoiceTimes:
        metrics, output = self._metrics.replicas[request.replica], request.output
        if request not in self._unfinished:
            self._unfinished[request] = len(request.choices)
            metrics.prompt_tokens.inc(len(output.prompt_token_ids))
            metrics.prompt_length.observe(len(output.prompt_token_ids))
            if metrics.prefix_caching:
                metrics.cache_queries.inc(len(output.prompt_token_ids))
                metrics.cache_hits.inc(output.num_cached_tokens)
        scheduled = request.choices[index].sequence.scheduled_at
        assert scheduled is not None
        metrics.queue_time.observe(scheduled - self._submitted)
        metrics.prefill_time.observe(now - scheduled)
        metrics.first_token.observe(now - self._arrival)
        return _ChoiceTimes(metrics, scheduled, now, now)

    def _finish(self, request: Request, index: int, choice: _ChoiceTimes) -> None:
        metrics, outputs = choice.metrics, request.output.outputs
        tokens, decode_time = len(outputs[index].token_ids), choice.latest - choice.first
        metrics.latency.observe(choice.latest - self._arrival)
        metrics.inference_time.observe(choice.latest - choice.scheduled)
        metrics.decode_time.observe(decode_time)
        if tokens > 1:
            metrics.time_per_token.observe(decode_time / (tokens - 1))
        metrics.output_length.observe(tokens)
        self._unfinished[request] -= 1
        if not self._unfinished[request]:
            metrics.longest_output.observe(max(len(output.token_ids) for output in outputs))


class _SchedulerState(Collector):
    """Read when scraped, so that a step pays nothing for it."""

    def __init__(self, replicas: Sequence[StepLoop], labels: list[Labels]) -> None:
        self._replicas, self._labels = replicas, labels

    def collect(self) -> Iterator[Metric]:
        names, gauge = list(self._labels[0]), GaugeMetricFamily
        running = gauge("vllm:num_requests_running", "Sequences that run.", labels=names)
        waiting = gauge("vllm:num_requests_waiting", "Sequences that wait.", labels=names)
        usage = gauge("vllm:kv_cache_usage_perc", "The cache's fullest part, 0 to 1.", labels=names)
        preempted = CounterMetricFamily("vllm:num_preemptions", "Preemptions.", labels=names)
        for replica, labels in zip(self._replicas, self._labels, strict=True):
            scheduler, values = replica.scheduler, list(labels.values())
            # A dead replica's scheduler stays as it was at its death.
            running.add_metric(values, 0 if replica.death else len(scheduler.running))
            waiting.add_metric(values, 0 if replica.death else len(scheduler.waiting))
            usage.add_metric(values, 0 if replica.death else scheduler.cache.usage)
            preempted.add_metric(values, scheduler.preemptions)
        yield from (running, waiting, usage, preempted)
