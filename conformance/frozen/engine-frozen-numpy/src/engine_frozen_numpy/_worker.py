"""A worker that calls the model with its four arguments, and a compiler that does nothing."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from engine.contract import (
    AttentionBackend,
    Batch,
    Bucket,
    CacheBudget,
    CachePlan,
    Compiler,
    ModelSource,
    Sampling,
    StepResult,
    Worker,
    WorkerConfig,
)

from ._ops import NumpyOps, Tensor
from ._sampler import sample

_CACHE_BYTES = 1 << 30


class NumpyWorker(Worker):
    def __init__(
        self, config: WorkerConfig, attention: AttentionBackend[Any, Any, Any], compiler: Compiler
    ) -> None:
        self._config, self._attention, self._compiler = config, attention, compiler
        self.close()

    def load(self, model: ModelSource) -> CacheBudget:
        assert not model.spec.requires
        forward = model.build(NumpyOps())
        self._forward = self._compiler.compile(forward, (), None, self._config.cache_dir)
        block_bytes = sum(map(self._attention.block_bytes, model.spec.layers))
        return CacheBudget(free_bytes=_CACHE_BYTES, block_bytes=block_bytes)

    def allocate(self, plan: CachePlan) -> None:
        layers = self._config.model.layers
        self._caches = [self._attention.allocate(layer, plan.num_blocks) for layer in layers]

    def forward(self, batch: Batch) -> None:
        layers, meta = self._config.model.layers, self._attention.plan(batch, None)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
            return self._attention.attend(layers[layer], q, k, v, self._caches[layer], meta)

        vectors = map(Tensor, (batch.token_ids, batch.positions, batch.logit_rows))
        self._logits = self._forward(*vectors, attend).values

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        future: Future[StepResult] = Future()
        future.set_result(sample(self._logits, sampling))
        return future

    def close(self) -> None:
        self._forward: Any = None
        self._caches: list[Any] = []
        self._logits: Any = None


class NoCompiler(Compiler):
    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> Callable[..., Any]:
        return fn

    def fingerprint(self) -> str:
        return "none"
