"""The paged KV cache. csrc/kernels.h has its layout."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.contract import AttentionBackend, Batch, Bucket, LayerSpec, WorkerConfig
from engine_native import _kernels, _memory
from engine_native._graph import Value, record, require


class Meta(NamedTuple):
    query_start: NDArray[np.int32]
    past_lens: NDArray[np.int32]
    block_tables: NDArray[np.int32]


class PagedAttention(AttentionBackend[Value, NDArray[np.uint8] | int, Meta]):
    """`attend` records a node. In place of a cache it gets that cache's number in the step."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config

    def block_bytes(self, layer: LayerSpec) -> int:
        return kernel_layer(layer, self._config).block_bytes

    def allocate(self, layer: LayerSpec, num_blocks: int) -> NDArray[np.uint8]:
        return _memory.zeros(num_blocks * self.block_bytes(layer))

    def plan(self, batch: Batch, bucket: Bucket | None) -> Meta:
        return Meta(batch.query_start, batch.past_lens, batch.block_tables)

    def attend(
        self,
        layer: LayerSpec,
        q: Value,
        k: Value,
        v: Value,
        cache: NDArray[np.uint8] | int,
        meta: Meta,
    ) -> Value:
        require(
            q.node.axis is _kernels.Axis.tokens
            and q.width == layer.heads * layer.head_size
            and k.width == v.width == layer.kv_heads * layer.head_size,
            "attention with other shapes than its layer's",
        )
        return record("attention", q.width, q, k, v, cache)


def kernel_layer(layer: LayerSpec, config: WorkerConfig) -> _kernels.AttentionLayer:
    # A window past the context is none, and may not fit 32 bits.
    window = layer.window if layer.window and layer.window < config.max_model_len else 0
    return _kernels.AttentionLayer(
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        scale=layer.scale,
        window=window,
        softcap=layer.softcap or 0,
        cache_type=_kernels.FloatType[config.kv_cache_dtype or config.dtype],
    )
