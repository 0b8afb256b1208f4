"""Paged attention in plain torch, for shapes of any size."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine.contract import AttentionBackend, Batch, Bucket, LayerSpec, Unsupported
from engine.sdk._batches import token_slots
from engine.sdk._device import TorchDevice
from engine.sdk._tiled_attention import LongSequence, attend_in_tiles, attend_with_lse, gather

# Bounds the copy of keys and values that one group makes.
_MAX_GATHERED_TOKENS = 16384
# Longer contexts than these are attended a tile at a time, so that memory does not grow with them.
_MAX_UNTILED_DECODE, _MAX_UNTILED_PREFILL = 8192, 2048


class _Group(NamedTuple):
    """G sequences with Q new tokens each and contexts of about L, attended in one call."""

    tokens: Tensor
    """[G * Q]. A sequence with fewer new tokens repeats its last one."""
    slots: Tensor
    """[G * L]"""
    mask: Tensor
    """[G, 1, Q, L], added to the scores."""


class _Meta(NamedTuple):
    write_slots: Tensor
    groups: dict[int | None, list[_Group | LongSequence]]
    """For causal layers, by their window."""
    bidirectional_groups: dict[int | None, list[_Group | LongSequence]]


class ReferenceAttention(AttentionBackend[Tensor, tuple[Tensor, Tensor], _Meta]):
    """Gathers each sequence's keys and values, then attends. It takes no buckets.

    A layer's cache is keys and values, each `[blocks, block_size, kv_heads, head_size]`. A latent
    layer's values are a view of its keys. Nothing before a window is read. Since 1.1 it has
    what `LATENT_ATTENTION`, `ATTENTION_SINKS`, `CACHE_GROUPS` and `BIDIRECTIONAL_ATTENTION` ask
    of a backend. What `plan` returns is private.
    """

    def __init__(self, device: TorchDevice) -> None:
        self._device = device
        self._block_size = device.config.capabilities.block_size
        model = device.config.model
        self._windows = {layer.window for layer in model.layers if not layer.bidirectional}
        self.__bidirectional_windows = {
            layer.window for layer in model.layers if layer.bidirectional
        }
        # A pooling step has hundreds of prompts of many lengths. Padding lets them share calls.
        self.__pad_queries = model.output_size is not None

    def block_bytes(self, layer: LayerSpec) -> int:
        numbers = self._block_size * layer.kv_heads * layer.head_size
        return (1 if layer.latent_size else 2) * numbers * self._device.dtype.itemsize

    def allocate(self, layer: LayerSpec, num_blocks: int) -> tuple[Tensor, Tensor]:
        # Left unwritten, so that the host commits a page only once a block is used.
        shape = (num_blocks, self._block_size, layer.kv_heads, layer.head_size)
        keys = torch.empty(shape, dtype=self._device.dtype, device=self._device.torch_device)
        return keys, keys[..., : layer.latent_size] if layer.latent_size else torch.empty_like(keys)

    def plan(self, batch: Batch, bucket: Bucket | None) -> _Meta:
        if bucket is not None:
            raise Unsupported(
                "ReferenceAttention has no static shapes. Declare no buckets with it."
            )
        similar = list(_similar_sequences(batch, self.__pad_queries))

        def groups(batch: Batch, window: int | None) -> list[_Group | LongSequence]:
            return [group for members in similar for group in self.__groups(batch, members, window)]

        causal = batch if batch.attention_ends is None else replace(batch, attention_ends=None)
        return _Meta(
            write_slots=self._device.upload(token_slots(batch, self._block_size).astype(np.int64)),
            groups={window: groups(causal, window) for window in self._windows},
            bidirectional_groups={w: groups(batch, w) for w in self.__bidirectional_windows},
        )

    def attend(
        self,
        layer: LayerSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: tuple[Tensor, Tensor],
        meta: _Meta,
    ) -> Tensor:
        return _write_and_attend(layer, q, k, v, None, cache, meta)

    def attend_with_sinks(
        self,
        layer: LayerSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        cache: tuple[Tensor, Tensor],
        meta: _Meta,
    ) -> Tensor:
        """`SupportsSinks`. Since 1.1."""
        return _write_and_attend(layer, q, k, v, sinks, cache, meta)

    def __groups(
        self, batch: Batch, members: NDArray[np.intp], window: int | None
    ) -> Iterator[_Group | LongSequence]:
        query_len, past = int(batch.query_lens[members].max()), int(batch.past_lens[members].max())
        key_len = query_len + (min(past, window - 1) if window else past)
        if key_len <= (_MAX_UNTILED_DECODE if query_len == 1 else _MAX_UNTILED_PREFILL):
            yield self._group(batch, members, window)
            return
        for index in members:
            tokens = slice(*batch.query_start[index : index + 2].tolist())
            ends = _attention_ends(batch)[tokens]
            yield LongSequence(
                tokens=tokens,
                past_len=int(batch.past_lens[index]),
                blocks=self._device.upload(batch.block_tables[index]),
                ends=self._device.upload(ends[:, None]),
                first_end=int(ends[0]),
            )

    def _group(self, batch: Batch, members: NDArray[np.intp], window: int | None) -> _Group:
        query_lens = batch.query_lens[members, None]
        new = np.minimum(np.arange(query_lens.max()), query_lens - 1)
        tokens = batch.query_start[members, None] + new
        query_positions = batch.past_lens[members, None] + new
        first = (
            np.maximum(query_positions[:, :1] - window + 1, 0)
            if window
            else 0 * query_positions[:, :1]
        )
        last = query_positions[:, -1:]
        key_positions = first + np.arange((last - first).max() + 1)
        visible = key_positions[:, None, :] < _attention_ends(batch)[tokens, None]
        if window:
            visible &= key_positions[:, None, :] > query_positions[:, :, None] - window
        # Past its end a sequence rereads its last token: a mask alone would let a stale NaN in.
        blocks, offsets = np.divmod(np.minimum(key_positions, last), self._block_size)
        slots = batch.block_tables[members[:, None], blocks] * self._block_size + offsets
        mask = np.where(visible[:, None], np.float32(0), np.float32(-np.inf))
        return _Group(
            tokens=self._device.upload(tokens.ravel()),
            slots=self._device.upload(slots.ravel()),
            mask=self._device.upload(mask).to(self._device.dtype),
        )


def _attention_ends(batch: Batch) -> NDArray[np.int32]:
    return batch.positions + 1 if batch.attention_ends is None else batch.attention_ends


def _similar_sequences(batch: Batch, pad_queries: bool) -> Iterator[NDArray[np.intp]]:
    """Sequences with equal or nearly equal query lengths, and contexts within a factor of two."""
    by_shape = defaultdict(list)
    lengths = zip(batch.query_lens.tolist(), batch.context_lens.tolist(), strict=True)
    for index, (query_len, context_len) in enumerate(lengths):
        # Rounding up to an eighth of the next power of two adds a quarter at most.
        multiple = max(8, 2 ** query_len.bit_length() // 8) if pad_queries else 1
        padded_len = math.ceil(query_len / multiple) * multiple
        by_shape[padded_len, max(context_len, 64).bit_length()].append(index)
    for (_, context_bits), members in by_shape.items():
        size = max(1, _MAX_GATHERED_TOKENS // 2**context_bits)
        for start in range(0, len(members), size):
            yield np.array(members[start : start + size])


def _write_and_attend(
    layer: LayerSpec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cache: tuple[Tensor, Tensor],
    meta: _Meta,
) -> Tensor:
    keys, values = cache
    keys.flatten(0, 1).index_copy_(0, meta.write_slots, k)
    if not layer.latent_size:
        values.flatten(0, 1).index_copy_(0, meta.write_slots, v)

    def attend(q: Tensor, group: _Group | LongSequence) -> Tensor:
        if isinstance(group, LongSequence):
            return attend_in_tiles(layer, q, keys, values, sinks, group)
        return _attend_group(layer, q, keys, values, sinks, group)

    groups = (meta.bidirectional_groups if layer.bidirectional else meta.groups)[layer.window]
    if len(groups) == 1 and not _is_padded(groups[0], len(q)):
        return attend(q, groups[0])
    out = q.new_empty(len(q), layer.heads * values.shape[-1])
    for group in groups:
        out[group.tokens] = attend(q[group.tokens], group)
    return out


def _is_padded(group: _Group | LongSequence, tokens: int) -> bool:
    return isinstance(group, _Group) and len(group.tokens) > tokens


def _attend_group(
    layer: LayerSpec, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, group: _Group
) -> Tensor:
    count, _, query_len, context_len = group.mask.shape
    k, v = (
        part.view(count, context_len, *part.shape[1:]).transpose(1, 2)
        for part in gather(layer, keys, values, group.slots)
    )
    if query_len == 1:
        # The heads that share a KV head become rows of one product.
        q = q.reshape(count, layer.kv_heads, -1, layer.head_size)
        return _softmax_attention(layer, q, k, v, sinks, group.mask).reshape(count, -1)
    q = q.unflatten(0, (count, query_len)).transpose(1, 2)
    out = _softmax_attention(layer, q, k, v, sinks, group.mask)
    return out.transpose(1, 2).reshape(count * query_len, -1)


def _softmax_attention(
    layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Tensor
) -> Tensor:
    if layer.softcap is None and sinks is None:
        out = functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, scale=layer.scale, enable_gqa=True
        )
    else:
        if (heads_per_kv := q.shape[1] // k.shape[1]) > 1:
            k, v = (part.repeat_interleave(heads_per_kv, dim=1) for part in (k, v))
        out, lse = attend_with_lse(layer, q, k, v, mask)
        if sinks is not None:
            # The share of the softmax that the sink leaves to the keys.
            out = out.mul_(torch.sigmoid(lse - sinks.view(q.shape[1], -1, 1)))
    return out[..., : layer.latent_size]
