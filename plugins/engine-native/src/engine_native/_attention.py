"""The paged KV cache. csrc/kernels.h has its layout."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.contract import AttentionBackend, Batch, Bucket, LayerSpec, WorkerConfig
from engine_native import _kernels, _memory
from engine_native._graph import Parameter, Value, record, require


class Meta(NamedTuple):
    query_start: NDArray[np.int32]
    past_lens: NDArray[np.int32]
    block_tables: list[NDArray[np.int32]]
    """For each cache group."""


class PagedAttention(AttentionBackend[Value, NDArray[np.uint8] | int, Meta]):
    """`attend` records a node. In place of a cache it gets that cache's number in the step."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config

    def block_bytes(self, layer: LayerSpec) -> int:
        return kernel_layer(layer, self._config).block_bytes

    def allocate(self, layer: LayerSpec, num_blocks: int) -> NDArray[np.uint8]:
        return _memory.zeros(num_blocks * self.block_bytes(layer))

    def plan(self, batch: Batch, bucket: Bucket | None) -> Meta:
        return Meta(batch.query_start, batch.past_lens, [batch.block_tables, *batch.group_tables])

    def attend(
        self,
        layer: LayerSpec,
        q: Value,
        k: Value,
        v: Value,
        cache: NDArray[np.uint8] | int,
        meta: Meta,
    ) -> Value:
        return self.attend_with_sinks(layer, q, k, v, None, cache, meta)

    def attend_with_sinks(
        self,
        layer: LayerSpec,
        q: Value,
        k: Value,
        v: Value,
        sinks: Parameter | None,
        cache: NDArray[np.uint8] | int,
        meta: Meta,
    ) -> Value:
        value_size = layer.latent_size or layer.head_size
        require(
            q.node.axis is _kernels.Axis.tokens
            and q.width == layer.heads * layer.head_size
            and k.width == layer.kv_heads * layer.head_size
            and v.width == layer.kv_heads * value_size <= k.width
            and (sinks is None or sinks.weight.shape == (layer.heads,)),
            "attention whose shapes do not match its layer",
        )
        # Latent values are read from the keys' cache, so nothing needs to compute them.
        values = k if layer.latent_size else v
        return record("attention", layer.heads * value_size, q, k, values, sinks, cache)


def kernel_layer(layer: LayerSpec, config: WorkerConfig) -> _kernels.AttentionLayer:
    # A window as long as the context has no effect, and may not fit 32 bits.
    window = layer.window if layer.window and layer.window < config.max_model_len else 0
    return _kernels.AttentionLayer(
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        scale=layer.scale,
        window=window,
        softcap=layer.softcap or 0,
        cache_type=_kernels.FloatType[config.kv_cache_dtype or config.dtype],
        latent_size=layer.latent_size or 0,
        bidirectional=layer.bidirectional,
    )
