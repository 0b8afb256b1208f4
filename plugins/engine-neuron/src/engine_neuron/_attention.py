"""Paged attention whose every shape follows from the bucket, with 32-bit indices."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine import sdk
from engine.contract import SCRATCH_BLOCK, AttentionBackend, Batch, Bucket, LayerSpec, Unsupported

# Finite, so that a fully masked row of padding gives no NaN.
_MASKED_SCORE = -1e30

Cache = tuple[Tensor, ...]


class _Context(NamedTuple):
    """The W blocks that each of S sequences reads. Positions count from the first of them."""

    blocks: Tensor
    """[S * W]"""
    queries: Tensor
    """[S, Q, 1]: the positions of the new tokens."""
    ends: Tensor
    """[S, 1]: what lies from here on is stale."""


class _Meta(NamedTuple):
    write_blocks: Tensor
    write_offsets: Tensor
    contexts: dict[int | None, _Context]
    """By the layer's window."""


class StaticAttention(AttentionBackend[Tensor, Cache, _Meta]):
    """A layer's cache is keys and values, each `[blocks, block_size, kv_heads, head_size]`.

    A latent layer has keys alone. No block that is wholly before a window is read.

    A bucket has one sequence or one token a sequence, so the packed tokens are `[S, Q]` already.
    """

    def __init__(self, device: sdk.TorchDevice) -> None:
        self._device = device
        self._block_size = device.config.capabilities.block_size
        self._windows = dict.fromkeys(layer.window for layer in device.config.model.layers)

    def block_bytes(self, layer: LayerSpec) -> int:
        numbers = self._block_size * layer.kv_heads * layer.head_size
        return (1 if layer.latent_size else 2) * numbers * self._device.dtype.itemsize

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        # Made on the host: filling them on the device would be one more graph to compile.
        shape = (num_blocks, self._block_size, layer.kv_heads, layer.head_size)
        return tuple(
            torch.zeros(shape, dtype=self._device.dtype).to(self._device.torch_device)
            for _ in range(1 if layer.latent_size else 2)
        )

    def plan(self, batch: Batch, bucket: Bucket | None) -> _Meta:
        if bucket is None or min(bucket.sequences, bucket.query_len) > 1:
            raise Unsupported(f"The neuron platform runs only its own buckets, and got {bucket}.")
        slots = sdk.token_slots(batch, self._block_size, bucket)
        return _Meta(
            write_blocks=self._device.upload(slots // self._block_size),
            write_offsets=self._device.upload(slots % self._block_size),
            contexts={window: self._context(batch, bucket, window) for window in self._windows},
        )

    def attend(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, cache: Cache, meta: _Meta
    ) -> Tensor:
        return self.attend_with_sinks(layer, q, k, v, None, cache, meta)

    def attend_with_sinks(
        self,
        layer: LayerSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        cache: Cache,
        meta: _Meta,
    ) -> Tensor:
        blocks, queries, ends = meta.contexts[layer.window]
        count, query_len, _ = queries.shape

        def write_and_gather(part: Tensor, new: Tensor) -> Tensor:
            # Once, and not through a view: else the compilers copy the whole cache.
            part.index_put_((meta.write_blocks, meta.write_offsets), new)
            return part.index_select(0, blocks).view(count, -1, layer.kv_heads, layer.head_size)

        k = write_and_gather(cache[0], k)
        v = k[..., : layer.latent_size] if layer.latent_size else write_and_gather(cache[1], v)
        key_positions = torch.arange(k.shape[1], dtype=torch.int32, device=q.device)
        # A weight of 0 would not keep a stale NaN out.
        v = _masked_fill(v, (key_positions >= ends).view(count, -1, 1, 1), 0.0)
        masked = key_positions > queries
        if layer.window is not None:
            masked = masked | (key_positions <= queries - layer.window)

        # The heads that share a KV head become rows of one product.
        q = q.reshape(count, query_len, layer.kv_heads, -1, layer.head_size).permute(0, 2, 3, 1, 4)
        scores = ((q * layer.scale).flatten(2, 3) @ k.permute(0, 2, 3, 1)).float()
        if layer.softcap is not None:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        scores = scores.view(count, layer.heads, query_len, -1)
        scores = _masked_fill(scores, masked.unsqueeze(1), _MASKED_SCORE)
        weights = _softmax(scores, sinks).to(v.dtype)
        out = weights.reshape(count, layer.kv_heads, -1, k.shape[1]) @ v.transpose(1, 2)
        out = out.view(count, layer.heads, query_len, -1).transpose(1, 2)
        return out.reshape(count * query_len, -1)

    def _context(self, batch: Batch, bucket: Bucket, window: int | None) -> _Context:
        size, count = self._block_size, bucket.sequences
        width = -(-bucket.context_len // size)
        past = sdk.padded(batch.past_lens, count)[:, None]
        first = np.zeros_like(past)
        if window is not None:
            width = min(width, -(-(window + bucket.query_len - 1) // size) + 1)
            first = np.maximum(past - window + 1, 0) // size
        columns = batch.block_tables.shape[1] + width
        tables = sdk.padded(batch.block_tables, count, columns, fill=SCRATCH_BLOCK)
        blocks = np.take_along_axis(tables, first + np.arange(width), axis=1)
        queries = past - first * size + np.arange(bucket.query_len, dtype=np.int32)
        ends = sdk.padded(batch.context_lens, count)[:, None] - first * size
        return _Context(*map(self._device.upload, (blocks.ravel(), queries[:, :, None], ends)))


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Of `[S, heads, Q, keys]`."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


def _masked_fill(x: Tensor, where: Tensor, value: float) -> Tensor:
    """`masked_fill`, whose value torch-xla would put into the graph as a float64."""
    return torch.where(where, x.new_full((1,), value), x)
