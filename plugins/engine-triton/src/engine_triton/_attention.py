"""The attention backend: plans a step on the host, and launches the kernels."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine import sdk
from engine.contract import SCRATCH_BLOCK, AttentionBackend, Batch, Bucket, LayerSpec
from engine_triton._device import Gpu, SimulatedGpu
from engine_triton._estimate import SPLIT_BYTES, block_bytes
from engine_triton._kernels.attention import MOST_SPLITS, Split, attend
from engine_triton._kernels.kv_cache import Cache, fp8_format, write_kv
from engine_triton._spans import LONGEST_SHORT_QUERY, Spans, cut, longest_first, most_spans
from engine_triton._tiles import Tiles, heads_per_program, span_tokens, tiles_for, value_size

# The fewest keys that are worth a program. A prefill tile has more results to write and merge.
LEAST_DECODE_KEYS, LEAST_PREFILL_KEYS = 128, 512
# Even in a large batch, so that one long context does not hold up all the others.
_LEAST_DECODE_SPLITS = 4
# A compute unit runs about so many decode programs in the place of one for prefill.
_PREFILL_PROGRAM_COST = 4


class _Meta(NamedTuple):
    slots: Tensor
    tables: Tensor
    ends: Tensor | None
    """`Batch.attention_ends`, if any layer is bidirectional."""
    decode: dict[int, Spans]
    """Of the short queries, by the tokens that a layer's tile holds. Empty if there are none."""
    prefill: dict[int, Spans]
    """The same for the others."""
    has_idle_tokens: bool
    """Some may be in no span."""


class PagedAttention(AttentionBackend[Tensor, Cache, _Meta]):
    """Nothing before a window is read."""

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
        decode = {span_tokens(layer, tiles.decode) for layer, tiles in self._tiles.items()}
        if bucket is not None and bucket.query_len == 1:
            spans = dict.fromkeys(decode, self._decode_spans(batch, bucket))
            return _Meta(slots, tables, ends, spans, {}, has_idle_tokens=False)
        prefill = {span_tokens(layer, tiles.prefill) for layer, tiles in self._tiles.items()}
        return _Meta(
            slots,
            tables,
            ends,
            decode=self._spans(batch, bucket, decode, short=True),
            prefill=self._spans(batch, bucket, prefill, short=False),
            has_idle_tokens=bucket is not None,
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
        new = q.new_zeros if meta.has_idle_tokens else q.new_empty
        out = new(len(q), layer.heads * value_size(layer))
        tiles, programs = self._tiles[layer], self._device.programs
        ends = meta.ends if layer.bidirectional else None
        if meta.prefill:
            spans = meta.prefill[span_tokens(layer, tiles.prefill)]
            split = _split(layer, spans, programs // _PREFILL_PROGRAM_COST, 1, LEAST_PREFILL_KEYS)
            # The kernel that cannot split needs fewer registers.
            wanted = split if split.programs > 1 else None
            attend(layer, tiles.prefill, q, cache, sinks, spans, ends, meta.tables, out, wanted)
        if meta.decode:
            spans = meta.decode[span_tokens(layer, tiles.decode)]
            split = _split(layer, spans, programs, _LEAST_DECODE_SPLITS, LEAST_DECODE_KEYS)
            attend(layer, tiles.decode, q, cache, sinks, spans, ends, meta.tables, out, split)
        return out

    def _ends(self, batch: Batch, tokens: int) -> Tensor:
        ends = batch.positions + 1 if batch.attention_ends is None else batch.attention_ends
        return self._device.upload(sdk.padded(ends, tokens, fill=1))

    def _decode_spans(self, batch: Batch, bucket: Bucket) -> Spans:
        """Padding attends to the scratch block, so that the result need not be cleared first."""
        count = len(batch.past_lens)
        padding = [(row, row, 1, 0, row) for row in range(count, bucket.sequences)]
        table = np.concatenate(
            [cut(batch, np.arange(count), 1), np.array(padding, np.int32).reshape(-1, 5)]
        )
        return Spans(self._device.upload(table), len(table), 1, bucket.context_len, len(table))

    def _spans(
        self, batch: Batch, bucket: Bucket | None, sizes: set[int], *, short: bool
    ) -> dict[int, Spans]:
        sequences = np.flatnonzero((batch.query_lens <= LONGEST_SHORT_QUERY) == short)
        shortest = 1 if short else LONGEST_SHORT_QUERY + 1
        upload, found = self._device.upload, {}
        for size in sizes:
            table = cut(batch, sequences, size)
            if not short:
                table = longest_first(table)
            if bucket is None and len(table):
                tokens, context = table[:, 2], int(batch.context_lens[sequences].max())
                found[size] = Spans(
                    upload(table), int(tokens.sum()), int(tokens.max()), context, len(table)
                )
            elif bucket and (most := most_spans(bucket, shortest, size)):
                busy = -(-bucket.tokens // size)
                table = sdk.padded(table, most, 5)
                found[size] = Spans(upload(table), bucket.tokens, size, bucket.context_len, busy)
        return found


def _split(layer: LayerSpec, spans: Spans, programs: int, least: int, least_keys: int) -> Split:
    """Shares out each span's context until there are so many programs."""
    unsplit = spans.busy * layer.heads // heads_per_program(layer)
    keys = min(spans.longest_context, layer.window or spans.longest_context)
    result_bytes = 4 * spans.tokens * layer.heads * value_size(layer)
    most = min(MOST_SPLITS, -(-keys // least_keys), max(1, SPLIT_BYTES // result_bytes))
    return Split(min(max(least, programs // unsplit), most), least_keys)
