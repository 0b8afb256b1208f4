"""Paged attention with static shapes. Replace the loop with your device's kernel.

A bucket has S sequences of Q tokens. S or Q is 1, so the packed tokens are `[S, Q]` already.
"""

from typing import NamedTuple

import numpy as np
from engine import sdk
from engine.contract import SCRATCH_BLOCK, AttentionBackend, Batch, Bucket, LayerSpec
from numpy import ndarray as Array

# Keys are read this many at a time, so that a step's memory does not grow with the context.
_TILE = 128
# The score of a sink that gets no weight. It is finite, since -inf minus -inf is NaN.
_NO_SINK = -1e30

Cache = dict[str, Array]
"""`keys` and `values`, each `[slots, kv_heads, head_size]`. Core never looks inside."""


class Meta(NamedTuple):
    slots: Array
    """[S * Q]: where each new token's key and value go."""
    block_tables: Array
    """[S, blocks]"""
    positions: Array
    """[S, Q]. Padded tokens repeat their sequence's last position."""


class Frozen11NumpyAttention(AttentionBackend[Array, Cache, Meta]):
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size

    def block_bytes(self, layer: LayerSpec) -> int:
        elements = 2 * self._block_size * layer.kv_heads * layer.head_size
        return elements * np.dtype(np.float32).itemsize

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        shape = (num_blocks * self._block_size, layer.kv_heads, layer.head_size)
        return {"keys": np.zeros(shape, np.float32), "values": np.zeros(shape, np.float32)}

    def plan(self, batch: Batch, bucket: Bucket | None) -> Meta:
        """Runs on the host, outside the compiled step."""
        assert bucket is not None, "the platform declares static shapes"
        count, blocks = bucket.sequences, -(-bucket.context_len // self._block_size)
        positions = batch.past_lens[:, None] + range(bucket.query_len)
        positions = positions.clip(max=batch.context_lens[:, None] - 1).astype("int32")
        return Meta(
            slots=sdk.token_slots(batch, self._block_size, bucket),
            block_tables=sdk.padded(batch.block_tables, count, blocks, fill=SCRATCH_BLOCK),
            positions=sdk.padded(positions, count, bucket.query_len),
        )

    def attend(
        self, layer: LayerSpec, q: Array, k: Array, v: Array, cache: Cache, meta: Meta
    ) -> Array:
        sinks = np.full(layer.heads, _NO_SINK, np.float32)
        return self.attend_with_sinks(layer, q, k, v, sinks, cache, meta)

    def attend_with_sinks(
        self, layer: LayerSpec, q: Array, k: Array, v: Array, sinks: Array, cache: Cache, meta: Meta
    ) -> Array:
        cache["keys"][meta.slots] = k
        cache["values"][meta.slots] = v
        # [S, kv_heads, heads // kv_heads, Q, head_size]
        q = q.reshape(*meta.positions.shape, layer.kv_heads, -1, layer.head_size)
        q = q.transpose(0, 2, 3, 1, 4)
        window = layer.window or meta.block_tables.shape[1] * self._block_size
        # Only these positions are read. Others may hold NaN, which a mask would not keep out.
        first, last = np.maximum(meta.positions[:, :1] - window + 1, 0), meta.positions[:, -1:]

        def add_tile(tile: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """An online softmax: the largest score so far, and two sums relative to it."""
            largest, total, out = state
            key_positions = first + tile * _TILE + np.arange(_TILE)
            blocks, offsets = np.divmod(np.minimum(key_positions, last), self._block_size)
            slots = np.take_along_axis(meta.block_tables, blocks, 1) * self._block_size + offsets
            scores = q @ cache["keys"][slots].transpose(0, 2, 3, 1)[:, :, None] * layer.scale
            if layer.softcap is not None:
                scores = layer.softcap * np.tanh(scores / layer.softcap)
            distance = (meta.positions[:, :, None] - key_positions[:, None])[:, None, None]
            scores = np.where((distance >= 0) & (distance < window), scores, -np.inf)
            new_largest = np.maximum(largest, scores.max(-1, keepdims=True))
            weights, rescale = np.exp(scores - new_largest), np.exp(largest - new_largest)
            out = out * rescale + weights @ cache["values"][slots].transpose(0, 2, 1, 3)[:, :, None]
            return new_largest, total * rescale + weights.sum(-1, keepdims=True), out

        # The sink is the first score, and its value is zero.
        ones = np.ones_like(q[..., :1])
        state = ones * sinks.reshape(layer.kv_heads, -1, 1, 1), ones, np.zeros_like(q)
        tiles = (last - first).max() // _TILE + 1
        for tile in range(tiles):
            state = add_tile(tile, state)
        _, total, out = state
        return (out / total).transpose(0, 3, 1, 2, 4).reshape(len(k), -1)
