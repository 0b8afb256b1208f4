"""A worker for any torch device."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.contract import (
    AttentionBackend,
    Batch,
    Bucket,
    CacheBudget,
    CachePlan,
    Compiler,
    LoraMatrices,
    ModelSource,
    Ops,
    Sampling,
    StepResult,
    SupportsLora,
    Worker,
)
from engine.sdk._batches import padded, scratch_batch, smallest_bucket, token_embeddings
from engine.sdk._compile_cache import compile_cache_dir
from engine.sdk._device import TorchDevice
from engine.sdk._model_step import Model, group_count, inputs_after_token_ids, with_cache
from engine.sdk._ops import TorchOps
from engine.sdk._recurrence import TorchRecurrence
from engine.sdk._sampler import Sampler
from engine.sdk._sampler_memory import float32_copies
from engine.sdk._startup import allocate_caches, cache_budget, warm_up_batches


class TorchWorker(Worker):
    """Composes a device, an attention backend, a compiler and ops. It supports `Feature.OVERLAP`.

    The compiler gets `fn(token_ids, positions, logit_rows, meta) -> logits`, which holds the
    weights and the cache, once for each bucket, largest first, and once for None unless shapes
    are static. Everything runs under `torch.no_grad`.

    Since 1.1 it supports rope positions, the recurrent layers, pooling and input embeddings; cache
    groups, sinks and bidirectional attention if the attention backend does; and LoRA if the ops
    have `load_lora`, as `TorchOps` does. For a model with rope positions, states, input embeddings,
    LoRA or several groups, `fn` takes one more argument before `meta`, which is group 0's: a tuple
    in which tensors are nested.

    Pass `sampler=Sampler(TorchDevice(config))` if the compiled function returns its logits on the
    CPU, as on a device that would have to compile for each way of sampling.
    """

    def __init__(
        self,
        device: TorchDevice,
        attention: AttentionBackend[Tensor, Any, Any],
        compiler: Compiler,
        *,
        ops: Ops[Tensor] | None = None,
        sampler: Sampler | None = None,
        recurrence: TorchRecurrence | None = None,
    ) -> None:
        self._config = device.config
        self._device = device
        self._attention = attention
        self._compiler = compiler
        self._ops = ops or TorchOps(device)
        self._sampler = sampler or Sampler(device)
        self.__recurrence = recurrence or TorchRecurrence(device)
        self._selected = False
        self._loaded: tuple[ModelSource, Model] | None = None
        self._steps: dict[Bucket | None, Callable[..., Tensor]] = {}
        self._logits = torch.empty(0)

    @torch.no_grad()
    def load(self, model: ModelSource) -> CacheBudget:
        self._device.select()
        self._selected = True
        if self._config.world_size > 1:
            self._device.join_ranks()
        forward = model.build_step(self._ops)
        self._loaded = model, forward
        self._device.synchronize()

        def cache_bytes(block_bytes: int) -> int:
            return self._device.cache_bytes(block_bytes, lambda: self._run_largest_step(forward))

        return cache_budget(
            self._config, model.spec, self._attention, self.__recurrence, cache_bytes
        )

    @torch.no_grad()
    def allocate(self, plan: CachePlan) -> None:
        assert self._loaded is not None, "load comes before allocate"
        model, forward = self._loaded
        step = self._with_cache(forward, plan)
        self._device.synchronize()
        for batch, bucket in warm_up_batches(self._config):
            example = self._inputs(batch, bucket)
            folder = compile_cache_dir(
                self._config, model, self._compiler, bucket=bucket, plan=plan
            )
            self._steps[bucket] = self._compiler.compile(step, example, bucket, folder)
            self._steps[bucket](*example)
            self._device.synchronize()

    @torch.no_grad()
    def forward(self, batch: Batch) -> None:
        bucket = smallest_bucket(self._config.capabilities.buckets, batch)
        self._logits = self._steps[bucket](*self._inputs(batch, bucket))[: len(batch.logit_rows)]

    @torch.no_grad()
    def sample(self, sampling: Sampling) -> Future[StepResult]:
        return self._sampler.sample(self._logits, sampling)

    def read_outputs(self) -> Future[NDArray[np.float32]]:
        """`SupportsPooling`. Since 1.1."""
        # A copy, since the next step may write its result to the same memory.
        rows = self._logits.to(torch.float32, copy=True)
        return self._device.download({"rows": rows}, lambda rows: rows)

    @torch.no_grad()
    def load_lora(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        """`SupportsLora`. Since 1.1."""
        cast(SupportsLora, self._ops).load_lora(slot, adapter)

    def close(self) -> None:
        self._loaded = None
        self._steps.clear()
        self._logits = torch.empty(0)
        if self._selected:
            self._selected = False
            self._device.release()

    def _with_cache(self, forward: Model, plan: CachePlan) -> Callable[..., Tensor]:
        parts = self._config.model, self._attention, self.__recurrence
        return with_cache(forward, *parts, allocate_caches(*parts, plan))

    def _inputs(self, batch: Batch, bucket: Bucket | None) -> tuple[Any, ...]:
        tokens = bucket.tokens if bucket else len(batch.token_ids)
        token_ids = self._device.upload(padded(batch.token_ids, tokens))
        if batch.carried_rows is not None:
            token_ids = self._sampler.carry(token_ids, padded(batch.carried_rows, tokens, fill=-1))
        parts = self._config.model, self._attention, self.__recurrence
        uploads = self._device.upload, self.__upload_embeddings
        return token_ids, *inputs_after_token_ids(*parts, *uploads, batch, bucket)

    def __upload_embeddings(self, batch: Batch, tokens: int, width: int) -> Tensor:
        device = self._device
        if self._config.capabilities.static_shapes:  # An op outside the step would be compiled.
            dense = torch.from_numpy(token_embeddings(batch, tokens, width))
            return dense.to(device.dtype).to(device.torch_device)
        # Most steps have no rows, and zeros need no upload.
        result = torch.zeros(tokens, width, dtype=device.dtype, device=device.torch_device)
        if batch.input_embeddings is not None and batch.embedding_rows is not None:
            rows = device.upload(batch.embedding_rows.astype(np.int64))
            result.index_copy_(0, rows, device.upload(batch.input_embeddings).to(device.dtype))
        return result

    def _run_largest_step(self, forward: Model) -> None:
        config = self._config
        full, rest = divmod(config.max_num_batched_tokens, config.max_model_len)
        query_lens = [config.max_model_len] * full + [rest] * (rest > 0)
        batch = scratch_batch(
            query_lens, config.capabilities.block_size, logit_rows=config.max_logit_rows
        )
        if width := config.model.input_size:
            rows = np.arange(len(batch.token_ids), dtype=np.int32)
            embeddings = np.zeros((len(rows), width), np.float32)
            batch = replace(batch, input_embeddings=embeddings, embedding_rows=rows)
        others = (1,) * (group_count(config.model) - 1)
        scratch = CachePlan(num_blocks=1, group_blocks=others, num_slots=1)
        logits = self._with_cache(forward, scratch)(*self._inputs(batch, None))
        logits.float().repeat(float32_copies(config), 1)  # Takes the memory that sampling will.
        self._device.synchronize()
