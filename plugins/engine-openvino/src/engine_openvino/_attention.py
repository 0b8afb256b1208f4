"""Attention as OpenVINO's PagedAttention operator."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from engine.contract import AttentionBackend, Batch, Bucket, EngineError, LayerSpec, WorkerConfig
from engine_openvino._openvino import Node, opset, ov
from engine_openvino._ops import output, reshape


@dataclass(eq=False)
class Pages:
    """A layer's keys or values. The compiled model decides their layout, and so allocates them."""

    num_blocks: int
    block_bytes: int
    tensor: Any = None


class Cache(NamedTuple):
    """`Pages`, or the graph's parameters for them."""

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


class PagedAttention(AttentionBackend[Node, Cache, Meta]):
    """`attend` emits nodes, so its cache and meta must be arguments of the compiled function."""

    def __init__(self, config: WorkerConfig) -> None:
        self._block_size = config.capabilities.block_size
        self._dtype = np.dtype(config.kv_cache_dtype or config.dtype)

    def block_bytes(self, layer: LayerSpec) -> int:
        return sum(self._key_and_value_bytes(layer))

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        return Cache(*(Pages(num_blocks, size) for size in self._key_and_value_bytes(layer)))

    def _key_and_value_bytes(self, layer: LayerSpec) -> tuple[int, int]:
        tokens, channels = self._block_size, layer.head_size
        # At 8 bits a float32 scale and zero point go with each channel of keys and token of values.
        extra = 8 if self._dtype == np.int8 else 0
        unit = layer.kv_heads * self._dtype.itemsize
        return unit * (tokens + extra) * channels, unit * tokens * (channels + extra)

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
        )

    def attend(self, layer: LayerSpec, q: Node, k: Node, v: Node, cache: Cache, meta: Meta) -> Node:
        width, kv_width = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
        inputs = [
            reshape(q, width),
            reshape(k, kv_width),
            reshape(v, kv_width),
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
            *_UNUSED_INPUTS.values(),
        ]
        outputs = [output(opset.constant(x) if isinstance(x, np.ndarray) else x) for x in inputs]
        try:
            node = ov.op._PagedAttentionExtension(outputs)
        except (AttributeError, RuntimeError) as error:
            raise EngineError(
                f"OpenVINO {ov.get_version()} has another PagedAttention operator than the one "
                "that this plugin was written for. Run: pip install 'openvino==2026.5.*'"
            ) from error
        info = node.get_rt_info()
        info["num_k_heads"] = info["num_v_heads"] = layer.kv_heads
        info["k_head_size"] = info["v_head_size"] = layer.head_size
        return node.output(0)


# The operator's last inputs, in order, with the values that turn their features off.
_UNUSED_INPUTS = {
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
