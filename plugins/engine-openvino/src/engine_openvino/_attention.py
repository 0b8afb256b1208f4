"""Attention as OpenVINO's PagedAttention operator."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.contract import AttentionBackend, Batch, Bucket, LayerSpec, WorkerConfig
from engine_openvino import _bidirectional, _memory
from engine_openvino._nodes import narrow, output, reshape
from engine_openvino._openvino import Node, incompatible_operator, opset, ov


@dataclass(eq=False)
class CacheTensor:
    """A layer's keys or values. The compiled model decides their layout, and so allocates them."""

    num_blocks: int
    block_bytes: int
    tensor: Any = None


class Cache(NamedTuple):
    """`CacheTensor`, or the graph's parameters for them."""

    keys: Any
    values: Any


class Meta(NamedTuple):
    """int32 arrays, or the graph's parameters for them."""

    past_lens: Any
    query_start: Any
    blocks: Any
    """The block tables end to end, without their padding."""
    blocks_start: Any
    max_context_len: Any
    spans: tuple[_bidirectional.Spans, ...]
    """One for each window that a bidirectional layer has."""


def within_window(batch: Batch, window: int | None, block_size: int) -> Batch:
    """Drops the blocks before the window: core has freed them, but the kernel would read them."""
    if window is None:
        return batch
    skipped = np.maximum(batch.past_lens + 1 - window, 0) // block_size
    width = batch.block_tables.shape[1]
    columns = np.minimum(np.arange(width - skipped.min()) + skipped[:, None], width - 1)
    tables = np.take_along_axis(batch.block_tables, columns, 1)
    return replace(batch, past_lens=batch.past_lens - skipped * block_size, block_tables=tables)


class PagedAttention(AttentionBackend[Node, Cache, Meta]):
    """`attend` emits nodes, so its cache and meta must be arguments of the compiled function."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._block_size = config.capabilities.block_size
        self._layers = config.model.layers
        self._span_windows = list(dict.fromkeys(x.window for x in self._layers if x.bidirectional))

    def block_bytes(self, layer: LayerSpec) -> int:
        return _memory.block_bytes(layer, self._config)

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        keys, values = (
            CacheTensor(num_blocks, size)
            for size in _memory.key_and_value_bytes(layer, self._config)
        )
        return Cache(keys, keys if _memory.keys_are_values(layer, self._config) else values)

    def plan(self, batch: Batch, bucket: Bucket | None) -> Meta:
        context_lens = batch.context_lens
        counts = -(-context_lens // self._block_size)
        blocks_start = np.zeros(len(counts) + 1, np.int32)
        np.cumsum(counts, out=blocks_start[1:])
        return Meta(
            past_lens=batch.past_lens,
            query_start=batch.query_start,
            blocks=batch.block_tables[np.arange(batch.block_tables.shape[1]) < counts[:, None]],
            blocks_start=blocks_start,
            max_context_len=np.array(context_lens.max(), np.int32),
            spans=tuple(_bidirectional.plan(batch, window) for window in self._span_windows),
        )

    def attend(self, layer: LayerSpec, q: Node, k: Node, v: Node, cache: Cache, meta: Meta) -> Node:
        return self._attend(layer, q, k, v, np.empty((0, 0, 0, 0), np.float32), cache, meta)

    def attend_with_sinks(
        self, layer: LayerSpec, q: Node, k: Node, v: Node, sinks: Node, cache: Cache, meta: Meta
    ) -> Node:
        by_kv_head = sinks.get_data().reshape(layer.kv_heads, -1)
        padded = np.pad(by_kv_head, [(0, 0), (0, self._padding_heads(layer))])
        return self._attend(layer, q, k, v, padded.reshape(1, -1, 1, 1), cache, meta)

    def _attend(
        self,
        layer: LayerSpec,
        q: Node,
        k: Node,
        v: Node,
        sinks: NDArray[np.float32],
        cache: Cache,
        meta: Meta,
    ) -> Node:
        kv_heads, size = layer.kv_heads, layer.head_size
        group, padding = layer.heads // kv_heads, self._padding_heads(layer)
        if padding:
            q = opset.pad(
                reshape(q, kv_heads, group * size), [0, 0, 0], [0, 0, padding * size], "constant"
            )
        q = reshape(q, (layer.heads + kv_heads * padding) * size)
        k = reshape(k, kv_heads * size)
        v = reshape(v, kv_heads * size) if layer.latent_size is None else k
        features = {"sinks": sinks}
        if layer.bidirectional:
            features |= meta.spans[self._span_windows.index(layer.window)]._asdict()
        x = _operator(layer, q, k, v, features, cache, meta)
        if padding:
            x = narrow(reshape(x, kv_heads, (group + padding) * size), 0, group * size)
        if layer.latent_size is not None:
            x = narrow(reshape(x, layer.heads, size), 0, layer.latent_size)
        return reshape(x, layer.heads * (layer.latent_size or size))

    def _padding_heads(self, layer: LayerSpec) -> int:
        """Query heads of zeros to add for each KV head.

        Layers whose keys have one shape share a kernel, which is made for one number of heads.
        """
        shape = layer.kv_heads, layer.head_size
        same_shape = (x for x in (layer, *self._layers) if (x.kv_heads, x.head_size) == shape)
        return (max(x.heads for x in same_shape) - layer.heads) // layer.kv_heads


def _operator(
    layer: LayerSpec,
    q: Node,
    k: Node,
    v: Node,
    features: dict[str, Any],
    cache: Cache,
    meta: Meta,
) -> Node:
    inputs = [
        q,
        k,
        v,
        cache.keys,
        cache.values,
        meta.past_lens,
        meta.query_start,
        meta.blocks,
        meta.blocks_start,
        np.array(layer.scale, np.float32),
        np.array(layer.window or 0, np.int32),
        np.empty(0, np.float32),  # ALiBi slopes
        meta.max_context_len,
        *(_LAST_INPUTS | features).values(),
    ]
    outputs = [output(opset.constant(x) if isinstance(x, np.ndarray) else x) for x in inputs]
    try:
        node = ov.op._PagedAttentionExtension(outputs)
    except (AttributeError, RuntimeError) as error:
        raise incompatible_operator("PagedAttention") from error
    info = node.get_rt_info()
    info["num_k_heads"] = info["num_v_heads"] = layer.kv_heads
    info["k_head_size"] = info["v_head_size"] = layer.head_size
    return node.output(0)


# The operator's last inputs, in order, with the values that turn their features off.
_LAST_INPUTS = {
    "score_aggregation_window": np.empty(0, np.int32),
    "rotated_block_indices": np.empty(0, np.int32),
    "rotation_deltas": np.empty(0, np.int32),
    "rotation_trig_lut": np.empty(0, np.float32),
    "xattention_threshold": np.empty(0, np.float32),
    "xattention_block_size": np.zeros((), np.int32),
    "xattention_stride": np.zeros((), np.int32),
    "sinks": np.empty((0, 0, 0, 0), np.float32),
    "adaptive_rkv_start_size": np.zeros((), np.int32),
    "adaptive_rkv_evictable_sizes": np.empty(0, np.int32),
    "adaptive_rkv_diversity_block_set_indices": np.empty(0, np.int32),
    "adaptive_rkv_diversity_block_set_indices_begins": np.empty(0, np.int32),
    "token_type_ids": np.empty(0, np.int32),
    "qq_bias": np.empty(0, np.uint8),
    "qq_bias_begins": np.empty(0, np.int32),
}
