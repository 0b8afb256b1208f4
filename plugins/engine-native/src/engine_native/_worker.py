"""Runs a model as one compiled step, and samples from its logits."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import sdk
from engine.contract import (
    AttentionBackend,
    Batch,
    CacheBudget,
    CachePlan,
    Compiler,
    LoraMatrices,
    ModelInputs,
    ModelSource,
    Sampling,
    StepResult,
    Worker,
    WorkerConfig,
)
from engine_native import _recurrence
from engine_native._graph import record
from engine_native._kernels import Axis, Index
from engine_native._lora import Slots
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
        self._step: CompiledStep | None = None
        self._logits = _NO_LOGITS

    def load(self, model: ModelSource) -> CacheBudget:
        config, spec = self._config, model.spec
        # These do not change what is packed. The compiler's fingerprint has the instruction set.
        packed_for = replace(config, options={}, kv_cache_dtype=None)
        folder = sdk.compile_cache_dir(packed_for, model, self._compiler)
        step = self._compiler.compile(lambda: self._record(model), (), None, folder)
        assert isinstance(step, CompiledStep)
        self._step = step

        sizes = [0] * (1 + max((layer.cache_group for layer in spec.layers), default=0))
        for layer in spec.layers:
            sizes[layer.cache_group] += self._attention.block_bytes(layer)
        block_bytes, *group_block_bytes = sizes
        slot_bytes = sum(map(_recurrence.slot_bytes, spec.states))
        free_bytes = sdk.host_cache_bytes(
            config,
            block_bytes,
            # Neither the file nor the adapters to come count as used yet.
            mapped_bytes=step.file_bytes + step.adapters.max_bytes,
            group_block_bytes=group_block_bytes,
            slot_bytes=slot_bytes,
        )
        return CacheBudget(
            free_bytes=free_bytes,
            block_bytes=block_bytes,
            group_block_bytes=tuple(group_block_bytes),
            slot_bytes=slot_bytes,
        )

    def allocate(self, plan: CachePlan) -> None:
        assert self._step is not None, "load comes first"
        spec, blocks = self._config.model, (plan.num_blocks, *plan.group_blocks)
        self._step.attach(
            [self._attention.allocate(layer, blocks[layer.cache_group]) for layer in spec.layers],
            [_recurrence.allocate(state, plan.num_slots) for state in spec.states],
        )

    def forward(self, batch: Batch) -> None:
        assert self._step is not None, "load comes first"
        token_ids = batch.token_ids
        if batch.carried_rows is not None:
            token_ids = self._sampler.carry(token_ids, batch.carried_rows)
        self._logits = self._step(token_ids, batch, self._attention.plan(batch, None))

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        return self._sampler.sample(self._logits, sampling)

    def read_outputs(self) -> Future[NDArray[np.float32]]:
        outputs: Future[NDArray[np.float32]] = Future()
        outputs.set_result(self._logits.copy())  # The next step overwrites them.
        return outputs

    def load_lora(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        assert self._step is not None, "load comes first"
        self._step.adapters.load(slot, adapter)

    def close(self) -> None:
        self._logits = _NO_LOGITS
        self._step = None

    def _record(self, model: ModelSource) -> Any:
        """Only this reads the checkpoint, and it is not called if the plan is on disk."""
        attention: Any = self._attention
        ops: Any = RecordingOps()
        layers, input_size = model.spec.layers, model.spec.input_size

        def attend(layer: int, q: Any, k: Any, v: Any, sinks: Any = None) -> Any:
            return attention.attend_with_sinks(layers[layer], q, k, v, sinks, layer, None)

        inputs = ModelInputs[Any](
            token_ids=Index.token_ids,
            positions=Index.positions,
            rope_positions=Index.rope_positions,
            logit_rows=Axis.logit_rows,
            attend=attend,
            attend_with_sinks=attend,
            recur=_recurrence.RecordingRecur(model.spec.states),
            input_embeddings=record("input_embeddings", input_size) if input_size else None,
            lora_slots=Slots(Axis.tokens) if model.spec.lora else None,
        )
        return model.build_step(ops)(inputs).logits
