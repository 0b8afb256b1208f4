"""What this machine could do at best, from its memory bandwidth and its arithmetic."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from workloads import Workload


class Machine:
    """As it is just now: a shared machine's speed changes from minute to minute."""

    def __init__(self) -> None:
        # numpy asks for huge pages, and torch reads them on every core.
        large, square = torch.from_numpy(np.ones(1 << 27, np.float32)), torch.ones(2048, 2048)
        self.bytes_per_second = large.nbytes / _seconds(large.sum)
        # Which of torch's two libraries is the faster depends on the CPU's maker.
        by_onednn = partial(
            torch.ops.mkldnn._linear_pointwise, square, square, None, "none", [], ""
        )
        self.flops_per_second = (
            2 * 2048**3 / min(map(_seconds, (by_onednn, lambda: square @ square)))
        )

    def limit(self, workload: Workload, config: Any, bits: float) -> float:
        """Output tokens a second, if each step took only as long as its slower resource.

        It counts the matrices alone, with arithmetic in float32.
        """
        body, head = matrix_weights(config)

        def step(tokens: int) -> float:
            arithmetic = 2 * (tokens * body + workload.requests * head) / self.flops_per_second
            return max(arithmetic, (body + head) * bits / 8 / self.bytes_per_second)

        prefill = step(workload.shared_tokens + workload.requests * workload.own_tokens)
        seconds = prefill + (workload.output_tokens - 1) * step(workload.requests)
        return workload.counted_tokens / seconds


def matrix_weights(config: Any) -> tuple[int, int]:
    """Those of the layers, and those of the head."""
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    layer = config.hidden_size * (attention + 3 * config.intermediate_size)
    return config.num_hidden_layers * layer, config.hidden_size * config.vocab_size


def _seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times)
