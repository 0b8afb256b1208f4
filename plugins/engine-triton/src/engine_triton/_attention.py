"""The attention backend: plans a step on the host, and launches the kernels."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine import sdk
from engine.contract import SCRATCH_BLOCK, AttentionBackend, Batch, Bucket, LayerSpec
from engine_triton._device import Gpu, SimulatedGpu
from engine_triton._estimate import MAX_SPLIT_BYTES, block_bytes
from engine_triton._kernels.attention import MAX_SPLITS, Split, attend
from engine_triton._kernels.kv_cache import Cache, fp8_format, write_kv
from engine_triton._query_blocks import (
    MAX_DECODE_QUERY_LEN,
    QueryBlocks,
    longest_first,
    max_query_blocks,
    query_block_table,
)
from engine_triton._tiles import Tiles, heads_per_program, query_block_size, tiles_for, value_size

# The fewest keys in a split. A prefill tile has more partial results to write and merge.
MIN_DECODE_KEYS, MIN_PREFILL_KEYS = 128, 512
# Even in a large batch, so that one long context does not hold up all the others.
_MIN_DECODE_SPLITS = 4
# One prefill program occupies a compute unit about as much as this many decode programs.
_PREFILL_PROGRAM_COST = 4


class _Meta(NamedTuple):
    slots: Tensor
    tables: Tensor
    ends: Tensor | None
    """`Batch.attention_ends`, if any layer is bidirectional."""
    decode: dict[int, QueryBlocks]
    """Of the sequences that use the decode tile, by query block size. Empty if there are none."""
    prefill: dict[int, QueryBlocks]
    """The same for the other sequences."""
    has_padding: bool
    """Some tokens may be in no query block, so the result must start as zeros."""


class PagedAttention(AttentionBackend[Tensor, Cache, _Meta]):
    """Keys before a sliding window are never read, so core may free their blocks."""

    def __init__(self, device: Gpu | SimulatedGpu) -> None:
        self._device = device
        self._block_size = device.config.capabilities.block_size
        self._bidirectional = any(layer.bidirectional for layer in device.config.model.layers)

    @cached_property
    def _tiles(self) -> dict[LayerSpec, Tiles]:
        config, architecture = self._device.config, self._device.architecture
        dtype, fp8 = config.dtype, config.kv_cache_dtype is not None
        return {layer: tiles_for(architecture, layer, dtype, fp8) for layer in config.model.layers}

    def block_bytes(self, layer: LayerSpec) -> int:
        return block_bytes(self._device.config, layer)

    def allocate(self, layer: LayerSpec, num_blocks: int) -> Cache:
        def keys_and_values(dtype: torch.dtype, *size: int) -> tuple[Tensor, Tensor | None]:
            shape = (num_blocks, layer.kv_heads, self._block_size, *size)
            keys = torch.empty(shape, dtype=dtype, device=self._device.torch_device)
            values = None if layer.latent_size else torch.empty_like(keys)
            for part in (keys,) if values is None else (keys, values):
                part[SCRATCH_BLOCK] = 0  # Warming up reads it.
            return keys, values

        if (name := self._device.config.kv_cache_dtype) is None:
            return Cache(*keys_and_values(self._device.dtype, layer.head_size))
        codes, scales = keys_and_values(torch.int8, layer.head_size), keys_and_values(torch.float32)
        return Cache(*codes, *scales, fp8_format(name, self._device.architecture))

    def plan(self, batch: Batch, bucket: Bucket | None) -> _Meta:
        upload = self._device.upload
        slots = upload(sdk.token_slots(batch, self._block_size, bucket))
        tables = upload(np.ascontiguousarray(batch.block_tables))
        if bucket is not None:
            # Padded on the device: at its full width the table can have megabytes.
            width = -(-bucket.context_len // self._block_size)
            wide = tables.new_full((bucket.sequences, width), SCRATCH_BLOCK)
            wide[: len(tables), : tables.shape[1]] = tables[:, :width]
            tables = wide
        ends = self._ends(batch, len(slots)) if self._bidirectional else None
        decode = {query_block_size(layer, tiles.decode) for layer, tiles in self._tiles.items()}
        if bucket is not None and bucket.query_len == 1:
            q_blocks = dict.fromkeys(decode, self._decode_query_blocks(batch, bucket))
            return _Meta(slots, tables, ends, q_blocks, {}, has_padding=False)
        prefill = {query_block_size(layer, tiles.prefill) for layer, tiles in self._tiles.items()}
        return _Meta(
            slots,
            tables,
            ends,
            decode=self._query_blocks(batch, bucket, decode, is_decode=True),
            prefill=self._query_blocks(batch, bucket, prefill, is_decode=False),
            has_padding=bucket is not None,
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
        new = q.new_zeros if meta.has_padding else q.new_empty
        out = new(len(q), layer.heads * value_size(layer))
        tiles, programs = self._tiles[layer], self._device.programs
        ends = meta.ends if layer.bidirectional else None
        if meta.prefill:
            q_blocks = meta.prefill[query_block_size(layer, tiles.prefill)]
            split = _split(layer, q_blocks, programs // _PREFILL_PROGRAM_COST, 1, MIN_PREFILL_KEYS)
            # The kernel that cannot split needs fewer registers.
            wanted = split if split.programs > 1 else None
            attend(layer, tiles.prefill, q, cache, sinks, q_blocks, ends, meta.tables, out, wanted)
        if meta.decode:
            q_blocks = meta.decode[query_block_size(layer, tiles.decode)]
            split = _split(layer, q_blocks, programs, _MIN_DECODE_SPLITS, MIN_DECODE_KEYS)
            attend(layer, tiles.decode, q, cache, sinks, q_blocks, ends, meta.tables, out, split)
        return out

    def _ends(self, batch: Batch, tokens: int) -> Tensor:
        ends = batch.positions + 1 if batch.attention_ends is None else batch.attention_ends
        return self._device.upload(sdk.padded(ends, tokens, fill=1))

    def _decode_query_blocks(self, batch: Batch, bucket: Bucket) -> QueryBlocks:
        """Padding attends to the scratch block, so that the result need not be cleared first."""
        count = len(batch.past_lens)
        padding = [(row, row, 1, 0, row) for row in range(count, bucket.sequences)]
        real = query_block_table(batch, np.arange(count), 1)
        table = np.concatenate([real, np.array(padding, np.int32).reshape(-1, 5)])
        rows = bucket.sequences
        return QueryBlocks(self._device.upload(table), rows, 1, bucket.context_len, rows)

    def _query_blocks(
        self, batch: Batch, bucket: Bucket | None, sizes: set[int], *, is_decode: bool
    ) -> dict[int, QueryBlocks]:
        sequences = np.flatnonzero((batch.query_lens <= MAX_DECODE_QUERY_LEN) == is_decode)
        min_query_len = 1 if is_decode else MAX_DECODE_QUERY_LEN + 1
        upload, found = self._device.upload, {}
        for size in sizes:
            table = query_block_table(batch, sequences, size)
            if not is_decode:
                table = longest_first(table)
            if bucket is None and len(table):
                tokens, context = table[:, 2], int(batch.context_lens[sequences].max())
                found[size] = QueryBlocks(
                    upload(table), int(tokens.sum()), int(tokens.max()), context, len(table)
                )
            elif bucket and (rows := max_query_blocks(bucket, min_query_len, size)):
                active = -(-bucket.tokens // size)
                table = sdk.padded(table, rows, 5)
                found[size] = QueryBlocks(
                    upload(table), bucket.tokens, size, bucket.context_len, active
                )
        return found


def _split(
    layer: LayerSpec, q_blocks: QueryBlocks, programs: int, min_splits: int, min_keys: int
) -> Split:
    """Splits each query block's context until the launch has about `programs` programs."""
    unsplit = q_blocks.active * layer.heads // heads_per_program(layer)
    keys = min(q_blocks.max_context_len, layer.window or q_blocks.max_context_len)
    partial_bytes = 4 * q_blocks.tokens * layer.heads * value_size(layer)
    max_splits = min(MAX_SPLITS, -(-keys // min_keys), max(1, MAX_SPLIT_BYTES // partial_bytes))
    return Split(min(max(min_splits, programs // unsplit), max_splits), min_keys)
