"""Paged attention, one sequence at a time. It reads the whole context, and masks a window."""

from typing import Any

import numpy as np
from engine.contract import AttentionBackend, Batch, Bucket, LayerSpec

from ._ops import Tensor


class NumpyAttention(AttentionBackend[Tensor, Any, list[tuple[slice, Any]]]):
    """A layer's cache is `[2, slots, kv_heads, head_size]`: keys, then values."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size

    def block_bytes(self, layer: LayerSpec) -> int:
        return 2 * self._block_size * layer.kv_heads * layer.head_size * 4

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Any:
        shape = 2, num_blocks * self._block_size, layer.kv_heads, layer.head_size
        # So that it shows if a block that was never written is read.
        return np.full(shape, np.nan, np.float32)

    def plan(self, batch: Batch, bucket: Bucket | None) -> list[tuple[slice, Any]]:
        """For each sequence, its new tokens and the slots of its context."""
        starts, sequences = batch.query_start.tolist(), []
        for index, length in enumerate(batch.context_lens):
            blocks, offsets = np.divmod(np.arange(length), self._block_size)
            slots = batch.block_tables[index, blocks] * self._block_size + offsets
            sequences.append((slice(*starts[index : index + 2]), slots))
        return sequences

    def attend(
        self,
        layer: LayerSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Any,
        meta: list[tuple[slice, Any]],
    ) -> Tensor:
        assert q.values.shape[1:] == (layer.heads, layer.head_size)
        assert k.values.shape[1:] == v.values.shape[1:] == (layer.kv_heads, layer.head_size)
        for tokens, slots in meta:
            cache[:, slots[tokens.start - tokens.stop :]] = k.values[tokens], v.values[tokens]
        results = [_attend(layer, q.values[tokens], *cache[:, slots]) for tokens, slots in meta]
        return Tensor(np.concatenate(results))


def _attend(layer: LayerSpec, q: Any, k: Any, v: Any) -> Any:
    k, v = (part.repeat(layer.heads // layer.kv_heads, axis=1) for part in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * layer.scale
    if layer.softcap is not None:
        scores = layer.softcap * np.tanh(scores / layer.softcap)
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    scores[:, (distance < 0) | (distance >= (layer.window or len(k)))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    out = weights / weights.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)
    return out.transpose(1, 0, 2).reshape(len(q), -1)
