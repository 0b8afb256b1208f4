"""Runs a model as one compiled graph, and samples from its logits on the host."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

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
from engine_openvino._device import Device
from engine_openvino._openvino import Node
from engine_openvino._ops import GraphOps

_log = logging.getLogger("engine.openvino")
# The CPU's kernels pack the weights on first use: one way for a few rows, another for many.
_WARM_UP_ROWS = (1, 8)


class OpenVinoWorker(Worker):
    def __init__(
        self, config: WorkerConfig, attention: AttentionBackend[Any, Any, Any], compiler: Compiler
    ) -> None:
        self._config = config
        self._attention = attention
        self._compiler = compiler
        self._sampler = sdk.Sampler(sdk.TorchDevice(config))
        self._step: Callable[..., Any] | None = None
        self._caches: tuple[Any, ...] = ()
        self._logits = torch.empty(0)
        self._torch_threads: int | None = None

    def load(self, model: ModelSource) -> CacheBudget:
        config, attention, layers = self._config, self._attention, model.spec.layers
        device = Device(config)
        _log.info(
            "OpenVINO on %s (%s): weights %s, activations %s, KV cache %s, no dynamic quantization",
            device.name,
            device.full_name,
            config.quantization or ("as stored" if config.dtype == "float32" else "16-bit"),
            device.activation_type,
            device.cache_type,
        )

        def graph(
            token_ids: Node, positions: Node, logit_rows: Node, meta: Any, caches: Any
        ) -> Node:
            def attend(layer: int, q: Node, k: Node, v: Node) -> Node:
                return attention.attend(layers[layer], q, k, v, caches[layer], meta)

            # Built in here, so that the checkpoint is not read if the graph is on disk.
            return model.build(GraphOps(config))(token_ids, positions, logit_rows, attend)

        # After each use torch's idle threads spin, on the cores that OpenVINO needs next.
        self._torch_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        self._caches = tuple(attention.allocate(layer, 1) for layer in layers)
        folder = sdk.compile_cache_dir(config, model, self._compiler)
        self._step = self._compiler.compile(
            graph, self._inputs(self._scratch_batch(1)), None, folder
        )
        for rows in _WARM_UP_ROWS:
            self.forward(self._scratch_batch(rows))
        block_bytes = sum(map(attention.block_bytes, layers))
        return CacheBudget(free_bytes=device.cache_bytes(block_bytes), block_bytes=block_bytes)

    def allocate(self, plan: CachePlan) -> None:
        layers = self._config.model.layers
        self._caches = tuple(self._attention.allocate(layer, plan.num_blocks) for layer in layers)
        self.forward(self._scratch_batch(1))

    def forward(self, batch: Batch) -> None:
        assert self._step is not None, "load comes first"
        self._logits = torch.from_numpy(self._step(*self._inputs(batch)))

    def sample(self, sampling: Sampling) -> Future[StepResult]:
        return self._sampler.sample(self._logits, sampling)

    def close(self) -> None:
        self._logits = torch.empty(0)
        self._step = None
        self._caches = ()
        if self._torch_threads is not None:
            torch.set_num_threads(self._torch_threads)
            self._torch_threads = None

    def _inputs(self, batch: Batch) -> tuple[Any, ...]:
        token_ids = batch.token_ids
        if batch.carried_rows is not None:
            token_ids = self._sampler.carry(torch.from_numpy(token_ids), batch.carried_rows).numpy()
        meta = self._attention.plan(batch, None)
        return token_ids, batch.positions, batch.logit_rows, meta, self._caches

    def _scratch_batch(self, sequences: int) -> Batch:
        return sdk.scratch_batch([1] * sequences, self._config.capabilities.block_size)
