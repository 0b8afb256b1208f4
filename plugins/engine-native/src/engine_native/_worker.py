"""Runs a model as one compiled step, and samples from its logits."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from engine import sdk
from engine.contract import (
    AttentionBackend,
    Batch,
    CacheBudget,
    CachePlan,
    Compiler,
    ModelSource,
    Sampling,
    StepResult,
    Worker,
    WorkerConfig,
)
from engine_native._ops import RecordingOps
from engine_native._program import CompiledStep

_NO_LOGITS = np.empty((0, 0), np.float32)


class NativeWorker(Worker):
    def __init__(
        self, config: WorkerConfig, attention: AttentionBackend[Any, Any, Any], compiler: Compiler
    ) -> None:
        self._config = config
        self._attention = attention
        self._compiler = compiler
        self._sampler = sdk.NumpySampler()
        self._step: Callable[..., Any] | None = None
        self._caches: tuple[Any, ...] = ()
        self._logits = _NO_LOGITS

    def load(self, model: ModelSource) -> CacheBudget:
        config, attention, layers = self._config, self._attention, model.spec.layers

        def step(token_ids: Any, positions: Any, logit_rows: Any, meta: Any, caches: Any) -> Any:
            def attend(layer: int, q: Any, k: Any, v: Any) -> Any:
                return attention.attend(layers[layer], q, k, v, caches[layer], meta)

            # Built in here, so that the checkpoint is not read if the plan is on disk.
            ops: Any = RecordingOps()
            return model.build(ops)(token_ids, positions, logit_rows, attend)

        self.allocate(CachePlan(num_blocks=1))
        example = self._inputs(sdk.scratch_batch([1], config.capabilities.block_size))
        # These do not change what is packed. The compiler's fingerprint has the instruction set.
        packed_for = replace(config, options={}, kv_cache_dtype=None)
        folder = sdk.compile_cache_dir(packed_for, model, self._compiler)
        self._step = compiled = self._compiler.compile(step, example, None, folder)
        assert isinstance(compiled, CompiledStep)
        block_bytes = sum(map(attention.block_bytes, layers))
        free_bytes = sdk.host_cache_bytes(config, block_bytes, mapped_bytes=compiled.weights.nbytes)
        return CacheBudget(free_bytes=free_bytes, block_bytes=block_bytes)

    def allocate(self, plan: CachePlan) -> None:
        layers = self._config.model.layers
        self._caches = tuple(self._attention.allocate(layer, plan.num_blocks) for layer in layers)

    def forward(self, batch: Batch) -> None:
        assert self._step is not None, "load comes first"
        self._logits = self._step(*self._inputs(batch))

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        return self._sampler.sample(self._logits, sampling)

    def close(self) -> None:
        self._logits = _NO_LOGITS
        self._step = None
        self._caches = ()

    def _inputs(self, batch: Batch) -> tuple[Any, ...]:
        token_ids = batch.token_ids
        if batch.carried_rows is not None:
            token_ids = self._sampler.carry(token_ids, batch.carried_rows)
        meta = self._attention.plan(batch, None)
        return token_ids, batch.positions, batch.logit_rows, meta, self._caches
