"""Runs a model as one compiled graph, and samples from its logits on the host."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from engine import sdk
from engine.contract import (
    SCRATCH_BLOCK,
    AttentionBackend,
    Batch,
    CacheBudget,
    CachePlan,
    Compiler,
    EngineError,
    LoraMatrices,
    ModelInputs,
    ModelSource,
    Sampling,
    StepResult,
    SupportsSinks,
    Worker,
    WorkerConfig,
)
from engine_openvino import _lora, _recurrence
from engine_openvino._attention import within_window
from engine_openvino._compiler import CompiledStep
from engine_openvino._device import Device
from engine_openvino._openvino import Node
from engine_openvino._ops import GraphOps

_log = logging.getLogger("engine.openvino")
# The CPU's kernels pack the weights on first use: one way for a few rows, another for many.
_WARM_UP_ROWS = (1, 8)


class _Inputs(NamedTuple):
    """What the graph takes, or its parameters for that."""

    token_ids: Any
    positions: Any
    rope_positions: Any
    logit_rows: Any
    metas: tuple[Any, ...]
    """One for each cache group and window."""
    caches: tuple[Any, ...]
    slots: Any
    states: tuple[Any, ...]
    input_embeddings: Any
    """Empty, like `slots` and `lora_slots`, if the model takes none."""
    lora_slots: Any


class OpenVinoWorker(Worker):
    def __init__(
        self, config: WorkerConfig, attention: AttentionBackend[Any, Any, Any], compiler: Compiler
    ) -> None:
        self._config = config
        self._attention = attention
        self._compiler = compiler
        self._sampler = sdk.Sampler(sdk.TorchDevice(config))
        self._step: CompiledStep | None = None
        self._caches: tuple[Any, ...] = ()
        self._states: tuple[Any, ...] = ()
        self._zero_slot = 0
        self._group_windows = list(
            dict.fromkeys((x.cache_group, x.window) for x in config.model.layers)
        )
        self._logits = torch.empty(0)
        self._torch_threads: int | None = None

    def load(self, model: ModelSource) -> CacheBudget:
        config, attention, layers = self._config, self._attention, model.spec.layers
        device = Device(config)
        _log.info("OpenVINO on %s: %s", device.description, device.precision)

        def graph(*nodes: Any) -> Node:
            # Built in here, so that the checkpoint is not read if the graph is on disk.
            step = model.build_step(GraphOps(config))
            return step(self._model_inputs(_Inputs(*nodes), device)).logits

        # After each use torch's idle threads spin, on the cores that OpenVINO needs next.
        self._torch_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        group_bytes = [0] * (1 + max((layer.cache_group for layer in layers), default=0))
        for layer in layers:
            group_bytes[layer.cache_group] += attention.block_bytes(layer)
        self._allocate([1] * len(group_bytes), num_slots=1)
        folder = sdk.compile_cache_dir(config, model, self._compiler)
        example = self._inputs(self._scratch_batch(1))
        self._step = cast(CompiledStep, self._compiler.compile(graph, example, None, folder))
        for rows in _WARM_UP_ROWS:
            self.forward(self._scratch_batch(rows))
        slot_bytes = sum(map(_recurrence.slot_bytes, model.spec.states))
        lora_bytes = sum(array.nbytes for array in self._step.variables.values())
        return CacheBudget(
            free_bytes=device.cache_bytes(group_bytes[0], group_bytes[1:], slot_bytes, lora_bytes),
            block_bytes=group_bytes[0],
            group_block_bytes=tuple(group_bytes[1:]),
            slot_bytes=slot_bytes,
        )

    def allocate(self, plan: CachePlan) -> None:
        self._allocate([plan.num_blocks, *plan.group_blocks], plan.num_slots)
        self.forward(self._scratch_batch(1))

    def forward(self, batch: Batch) -> None:
        assert self._step is not None, "load comes first"
        self._logits = torch.from_numpy(self._step(*self._inputs(batch)))
        # OpenVINO 2026.5 can leave a step unfinished and raise nothing, as with ONEDNN_VERBOSE.
        if len(self._logits) != len(batch.logit_rows):
            raise EngineError(
                f"OpenVINO returned {len(self._logits)} rows of logits, not "
                f"{len(batch.logit_rows)}. Unset any ONEDNN_* variables, or use --platform cpu."
            )

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        return self._sampler.sample(self._logits, sampling)

    def read_outputs(self) -> Future[NDArray[np.float32]]:
        future: Future[NDArray[np.float32]] = Future()
        future.set_result(self._logits.numpy().copy())
        return future

    def load_lora(self, slot: int, adapter: Mapping[str, Sequence[LoraMatrices | None]]) -> None:
        assert self._step is not None, "load comes first"
        assert self._config.model.lora is not None
        _lora.load(self._config.model.lora, self._step.variables, slot, adapter)

    def close(self) -> None:
        self._logits = torch.empty(0)
        self._step = None
        self._caches = self._states = ()
        if self._torch_threads is not None:
            torch.set_num_threads(self._torch_threads)
            self._torch_threads = None

    def _allocate(self, num_blocks: list[int], num_slots: int) -> None:
        model = self._config.model
        self._caches = tuple(
            self._attention.allocate(layer, num_blocks[layer.cache_group]) for layer in model.layers
        )
        self._states = tuple(_recurrence.allocate(spec, num_slots) for spec in model.states)
        self._zero_slot = num_slots

    def _inputs(self, batch: Batch) -> _Inputs:
        model = self._config.model
        token_ids, block_size = batch.token_ids, self._config.capabilities.block_size
        if batch.carried_rows is not None:
            token_ids = self._sampler.carry(torch.from_numpy(token_ids), batch.carried_rows).numpy()
        metas = tuple(
            self._attention.plan(within_window(batch.for_group(group), window, block_size), None)
            for group, window in self._group_windows
        )
        return _Inputs(
            token_ids=token_ids,
            positions=batch.positions,
            rope_positions=batch.positions
            if batch.rope_positions is None
            else batch.rope_positions,
            logit_rows=batch.logit_rows,
            metas=metas,
            caches=self._caches,
            slots=_recurrence.plan(batch, self._zero_slot) if self._states else (),
            states=self._states,
            input_embeddings=_embeddings(batch, model.input_size) if model.input_size else (),
            lora_slots=_lora_slots(batch) if model.lora else (),
        )

    def _model_inputs(self, nodes: _Inputs, device: Device) -> ModelInputs[Node]:
        model, attention = self._config.model, self._attention

        def cache_and_meta(layer: int) -> tuple[Any, Any]:
            key = model.layers[layer].cache_group, model.layers[layer].window
            return nodes.caches[layer], nodes.metas[self._group_windows.index(key)]

        def attend(layer: int, q: Node, k: Node, v: Node) -> Node:
            return attention.attend(model.layers[layer], q, k, v, *cache_and_meta(layer))

        def attend_with_sinks(layer: int, q: Node, k: Node, v: Node, sinks: Node) -> Node:
            return cast("SupportsSinks[Node]", attention).attend_with_sinks(
                model.layers[layer], q, k, v, sinks, *cache_and_meta(layer)
            )

        return ModelInputs(
            token_ids=nodes.token_ids,
            positions=nodes.positions,
            logit_rows=nodes.logit_rows,
            attend=attend,
            attend_with_sinks=attend_with_sinks,
            rope_positions=nodes.rope_positions,
            recur=_recurrence.PagedRecurrence(device.core, nodes.states, nodes.slots),
            input_embeddings=nodes.input_embeddings if model.input_size else None,
            lora_slots=nodes.lora_slots if model.lora else None,
        )

    def _scratch_batch(self, rows: int) -> Batch:
        """One sequence, since the selective scan refuses two that write the same slot."""
        batch = sdk.scratch_batch([rows], self._config.capabilities.block_size, logit_rows=rows)
        groups = max((group for group, _ in self._group_windows), default=0)
        slots = np.full(1, SCRATCH_BLOCK, np.int32)
        return replace(
            batch, group_tables=(batch.block_tables,) * groups, read_slots=slots, write_slots=slots
        )


def _embeddings(batch: Batch, width: int) -> NDArray[np.float32]:
    rows = np.zeros((len(batch.token_ids), width), np.float32)
    if batch.input_embeddings is not None:
        rows[batch.embedding_rows] = batch.input_embeddings
    return rows


def _lora_slots(batch: Batch) -> NDArray[np.int32]:
    if batch.lora_slots is None:
        return np.zeros_like(batch.token_ids)
    return batch.lora_slots.repeat(batch.query_lens)
