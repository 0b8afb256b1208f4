"""Paged attention, one sequence at a time. Replace the loop with your device's kernel."""

from typing import NamedTuple

import numpy as np
import torch
from engine import sdk
from engine.contract import AttentionBackend, Batch, Bucket, LayerSpec
from torch import Tensor


class Cache(NamedTuple):
    """Each is `[blocks, block_size, kv_heads, head_size]`. Core never looks inside."""

    keys: Tensor
    values: Tensor


class Meta(NamedTuple):
    slots: Tensor
    """Where each new token's key and value go."""
    block_tables: Tensor
    query_lens: list[int]
    context_lens: list[int]


class Frozen11Attention(AttentionBackend[Tensor, Cache, Meta]):
    def __init__(self, device: sdk.TorchDevice) -> None:
        self._device = device
        self._block_size = device.config.capabilities.block_size

    def block_bytes(self, layer: LayerSpec) -> int:
        elements = 2 * self._block_size * layer.kv_heads * layer.head_size
        return elements * self._device.dtype.itemsize

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        shape = (num_blocks, self._block_size, layer.kv_heads, layer.head_size)
        keys = torch.empty(shape, dtype=self._device.dtype, device=self._device.torch_device)
        return Cache(keys, torch.empty_like(keys))

    def plan(self, batch: Batch, bucket: Bucket | None) -> Meta:
        slots = sdk.token_slots(batch, self._block_size)
        return Meta(
            slots=self._device.upload(slots.astype(np.int64)),
            block_tables=self._device.upload(batch.block_tables),
            query_lens=batch.query_lens.tolist(),
            context_lens=batch.context_lens.tolist(),
        )

    def attend(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, cache: Cache, meta: Meta
    ) -> Tensor:
        cache.keys.flatten(0, 1).index_copy_(0, meta.slots, k)
        cache.values.flatten(0, 1).index_copy_(0, meta.slots, v)
        sequences = zip(q.split(meta.query_lens), meta.block_tables, meta.context_lens, strict=True)
        return torch.cat([_attend_one(layer, cache, *sequence) for sequence in sequences])


def _attend_one(layer: LayerSpec, cache: Cache, q: Tensor, blocks: Tensor, length: int) -> Tensor:
    # Cut off, and not just masked: past the length the cache may hold NaN.
    k, v = (part[blocks].flatten(0, 1)[:length] for part in cache)
    k, v = (part.repeat_interleave(layer.heads // layer.kv_heads, dim=1) for part in (k, v))
    positions = torch.arange(len(k), device=q.device)
    distance = positions[length - len(q) : length, None] - positions
    visible = distance >= 0
    if layer.window is not None:
        visible &= distance < layer.window
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * layer.scale
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights.to(v.dtype), v).flatten(1)
