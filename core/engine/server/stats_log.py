"""The log's periodic line of throughput and cache use."""

import logging
import time
from collections import defaultdict

from prometheus_client import CollectorRegistry

logger = logging.getLogger(__name__)

STATS_SECONDS = 10


class StatsLog:
    """It reads the metrics, so that requests pay nothing for it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._before, self._since = self._read(), time.monotonic()

    def log(self) -> None:
        """A line for each replica that has had work since the last call."""
        before, since = self._before, self._since
        self._before, self._since = self._read(), time.monotonic()
        seconds = self._since - since
        for replica, now in self._before.items():
            gained = {name: value - before[replica][name] for name, value in now.items()}
            prompt, generated = gained["prompt_tokens_total"], gained["generation_tokens_total"]
            running, waiting = now["num_requests_running"], now["num_requests_waiting"]
            if not (prompt or generated or running or waiting):
                continue
            parts = [
                f"{prompt / seconds:.1f} prompt tokens/s",
                f"{generated / seconds:.1f} generated tokens/s",
                f"{running:.0f} running",
                f"{waiting:.0f} waiting",
                f"KV cache {now['kv_cache_usage_perc']:.1%} full",
            ]
            if queries := gained["prefix_cache_queries_total"]:
                parts.append(f"prefix cache hits {gained['prefix_cache_hits_total'] / queries:.1%}")
            if preemptions := gained["num_preemptions_total"]:
                parts.append(f"{preemptions:.0f} preempted")
            logger.info("%s: %s", f"Engine {replica}".strip(), ", ".join(parts))

    def _read(self) -> dict[str, dict[str, float]]:
        """Each metric's value, by replica."""
        values: dict[str, dict[str, float]] = defaultdict(dict)
        for family in self._registry.collect():
            for name, labels, value, *_ in family.samples:
                if name.startswith("vllm:"):
                    values[labels.get("engine", "")][name.removeprefix("vllm:")] = value
        return values
