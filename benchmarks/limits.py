"""What this machine could do at best, from its memory bandwidth and its arithmetic."""

import time
from collections.abc import Callable
from typing import Any

import torch
from workloads import Workload


class Machine:
    def __init__(self) -> None:
        large, square = torch.ones(16384, 4096), torch.ones(2048, 2048)
        self.bytes_a_second = large.nbytes / _least_seconds(large.sum)
        self.flops_a_second = 2 * 2048**3 / _least_seconds(lambda: square @ square)

    def limit(self, workload: Workload, config: Any, bits: int) -> float | None:
        """Output tokens a second, if each step took only as long as its slower resource.

        It counts the matrices alone, with arithmetic in float32. Speculation has no such limit.
        """
        if workload.is_edit:
            return None
        attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
        layer = config.hidden_size * (attention + 3 * config.intermediate_size)
        body, head = config.num_hidden_layers * layer, config.hidden_size * config.vocab_size

        def step(tokens: int) -> float:
            arithmetic = 2 * (tokens * body + workload.requests * head) / self.flops_a_second
            return max(arithmetic, (body + head) * bits / 8 / self.bytes_a_second)

        prefill = step(workload.shared_tokens + workload.requests * workload.own_tokens)
        seconds = prefill + (workload.output_tokens - 1) * step(workload.requests)
        return workload.requests * workload.output_tokens / seconds


def _least_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
