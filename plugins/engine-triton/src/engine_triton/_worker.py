"""The torch worker, with a warm-up of every kernel and clear out-of-memory errors."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton

from engine import sdk
from engine.contract import (
    SCRATCH_BLOCK,
    AttentionBackend,
    Batch,
    CacheBudget,
    CachePlan,
    Compiler,
    EngineError,
    ModelSource,
    Sampling,
    StepResult,
    Unsupported,
    WorkerConfig,
)
from engine_triton._attention import MIN_PREFILL_KEYS
from engine_triton._ops import TritonOps
from engine_triton._query_blocks import MAX_DECODE_QUERY_LEN

_MODEL_TOO_LARGE = (
    "Stop other programs that use it, or lower --max-num-batched-tokens. `engine doctor MODEL` "
    "shows whether the model fits, and with which --tensor-parallel-size."
)
_CACHE_TOO_LARGE = "Lower --gpu-memory-utilization, or --kv-cache-memory-bytes if you gave it."


@contextmanager
def _explaining_errors(task: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except triton.OutOfResources as error:
        raise Unsupported(
            f"A kernel for this model's heads needs {error.required} of {error.name}, and this GPU "
            f"has {error.limit}. Use a 16-bit --dtype if you did not, or else --platform cpu."
        ) from error
    except RuntimeError as error:
        # The driver's own failures, as in building a graph, have no class of their own.
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        raise EngineError(f"The GPU ran out of memory while {task}. {remedy}") from error


class GpuWorker(sdk.TorchWorker):
    def __init__(
        self,
        device: sdk.TorchDevice,
        attention: AttentionBackend[torch.Tensor, Any, Any],
        compiler: Compiler,
    ) -> None:
        super().__init__(device, attention, compiler, ops=TritonOps(device))
        self._gpu = device

    def load(self, model: ModelSource) -> CacheBudget:
        with _explaining_errors("loading the model", _MODEL_TOO_LARGE):
            return super().load(model)

    def allocate(self, plan: CachePlan) -> None:
        with _explaining_errors("making the KV cache and the graphs", _CACHE_TOO_LARGE):
            super().allocate(plan)
            if self._gpu.config.simulate:
                return  # The interpreter compiles nothing.
            # This needs the real cache: on AMD, a tensor past 2 GiB gets kernels of its own.
            for batch in _kernel_warm_up_batches(self._gpu.config):
                super().forward(batch)
            self._gpu.synchronize()

    def forward(self, batch: Batch) -> None:
        with _explaining_errors("running a step", _CACHE_TOO_LARGE):
            super().forward(batch)

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        with _explaining_errors("sampling", _CACHE_TOO_LARGE):
            return super().sample(sampling)


def _kernel_warm_up_batches(config: WorkerConfig) -> Iterator[Batch]:
    block_size, longest = config.capabilities.block_size, config.max_model_len
    # Matmuls choose their tiles by a step's tokens. These prompts are too short to be split.
    most, length = config.max_num_batched_tokens, min(MIN_PREFILL_KEYS, longest)
    for tokens in sorted({most, *(2**power for power in range(most.bit_length()))}, reverse=True):
        full, rest = divmod(tokens, length)
        lengths, rows = [length] * full + [rest] * (rest > 0), min(tokens, config.max_logit_rows)
        yield sdk.scratch_batch(lengths, block_size, logit_rows=rows)

    # A short and a long query, on contexts that are split.
    length = min(MAX_DECODE_QUERY_LEN + 1, longest)
    batch, past = (
        sdk.scratch_batch([length, 1], block_size),
        min(MIN_PREFILL_KEYS, longest - length),
    )
    yield replace(
        batch,
        positions=batch.positions + past,
        past_lens=batch.past_lens + past,
        block_tables=np.full((2, (past + length) // block_size + 1), SCRATCH_BLOCK, np.int32),
    )
