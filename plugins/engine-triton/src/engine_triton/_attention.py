"""The attention backend: plans a step on the host, and launches the kernels."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine import sdk
from engine.contract import SCRATCH_BLOCK, AttentionBackend, Batch, Bucket, LayerSpec
from engine_triton._device import Gpu, SimulatedGpu
from engine_triton._kernels.attention import LEAST_SPLIT_TOKENS, MOST_SPLITS, attend
from engine_triton._kernels.rows import write_kv
from engine_triton._tiles import Tiles, heads_per_program, tiles_for, value_size

# Even in a large batch, so that one long context does not hold up all the others.
_LEAST_SPLITS = 4

Cache = tuple[Tensor, ...]


class _Meta(NamedTuple):
    slots: Tensor
    tables: Tensor
    decode: Tensor | None
    """The spans of the sequences with one new token."""
    prefill: dict[int, Tensor]
    """The spans of the others, by the tokens that a layer's tile holds."""
    longest: int
    """No decoding sequence has a longer context."""


class PagedAttention(AttentionBackend[Tensor, Cache, _Meta]):
    """A layer's cache is keys and values, each `[blocks, kv_heads, block_size, head_size]`.

    A latent layer has keys alone. Nothing before a window is read.
    """

    def __init__(self, device: Gpu | SimulatedGpu) -> None:
        self._device = device
        self._block_size = device.config.capabilities.block_size

    @cached_property
    def _tiles(self) -> dict[LayerSpec, Tiles]:
        config, architecture = self._device.config, self._device.architecture
        return {
            layer: tiles_for(architecture, layer, config.dtype) for layer in config.model.layers
        }

    def block_bytes(self, layer: LayerSpec) -> int:
        numbers = layer.kv_heads * self._block_size * layer.head_size
        return (1 if layer.latent_size else 2) * numbers * self._device.dtype.itemsize

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        shape = (num_blocks, layer.kv_heads, self._block_size, layer.head_size)
        keys = torch.empty(shape, dtype=self._device.dtype, device=self._device.torch_device)
        cache = (keys,) if layer.latent_size else (keys, torch.empty_like(keys))
        for part in cache:
            part[SCRATCH_BLOCK] = 0  # Warming up reads it.
        return cache

    def plan(self, batch: Batch, bucket: Bucket | None) -> _Meta:
        upload = self._device.upload
        slots = upload(sdk.token_slots(batch, self._block_size, bucket))
        tables = upload(np.ascontiguousarray(batch.block_tables))
        decoding = batch.query_lens == 1
        decode = _spans(batch, np.flatnonzero(decoding), 1)
        if bucket is not None:
            assert bucket.query_len == 1, "the platform declares only decode buckets"
            # Padded on the device: at its full width the table can have megabytes.
            width = -(-bucket.context_len // self._block_size)
            wide = tables.new_full((bucket.sequences, width), SCRATCH_BLOCK)
            wide[: len(tables), : tables.shape[1]] = tables[:, :width]
            padding = [(row, row, 1, 0) for row in range(len(decode), bucket.sequences)]
            decode = np.concatenate([decode, np.array(padding, np.int32).reshape(-1, 4)])
            return _Meta(slots, wide, upload(decode), {}, bucket.context_len)

        others = np.flatnonzero(~decoding)
        sizes = {self._span_tokens(layer) for layer in self._tiles} if len(others) else set()
        return _Meta(
            slots,
            tables,
            decode=upload(decode) if len(decode) else None,
            prefill={size: upload(_longest_first(_spans(batch, others, size))) for size in sizes},
            longest=int(batch.context_lens[decoding].max(initial=0)),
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
        write_kv(k, v, cache, meta.slots)
        out = q.new_empty(len(q), layer.heads * value_size(layer))
        tiles = self._tiles[layer]
        if meta.prefill:
            spans = meta.prefill[self._span_tokens(layer)]
            attend(layer, tiles.prefill, q, cache, sinks, spans, meta.tables, out)
        if meta.decode is not None:
            unsplit = len(meta.decode) * layer.heads // heads_per_program(layer)
            wanted = max(_LEAST_SPLITS, self._device.programs // unsplit)
            splits = min(wanted, MOST_SPLITS, -(-meta.longest // LEAST_SPLIT_TOKENS))
            attend(layer, tiles.decode, q, cache, sinks, meta.decode, meta.tables, out, splits)
        return out

    def _span_tokens(self, layer: LayerSpec) -> int:
        return self._tiles[layer].prefill.rows // heads_per_program(layer)


def _spans(batch: Batch, sequences: NDArray[np.intp], size: int) -> NDArray[np.int32]:
    """Those sequences' new tokens, `size` at a time, as the attention kernel takes them."""
    lengths = batch.query_lens
    counts = -(-lengths[sequences] // size)
    owners = np.repeat(sequences, counts)
    offsets = (np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)) * size
    columns = (
        owners,
        batch.query_start[owners] + offsets,
        np.minimum(lengths[owners] - offsets, size),
        batch.past_lens[owners] + offsets,
    )
    return np.stack(columns, axis=1).astype(np.int32)


def _longest_first(spans: NDArray[np.int32]) -> NDArray[np.int32]:
    """Programs start in order, and the short ones then fill the gaps at the end."""
    return spans[np.argsort(-spans[:, 3])]
