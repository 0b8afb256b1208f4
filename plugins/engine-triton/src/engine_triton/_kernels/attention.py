# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Attention over the paged cache, `[blocks, kv_heads, block_size, head_size]`.

The host cuts a batch into spans: some consecutive new tokens of one sequence. A program takes one
span and one KV head. Its rows are each of the span's tokens with each query head of that KV head,
so that keys and values are read once for the group, and decoding too uses the matrix units. Very
wide heads leave registers for fewer rows, so several programs then divide a KV head's query heads.

With few spans, several programs share a span's context, and a second kernel merges their results.

A latent layer has no cache of values. They are the first HEAD channels of its keys.

`ends` is `Batch.attention_ends` in a bidirectional layer. It is None in a causal one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.contract import LayerSpec
from engine_triton._kernels.kv_cache import Cache, from_fp8
from engine_triton._spans import Spans
from engine_triton._tiles import Tile, heads_per_program, padded_size, value_size

MOST_SPLITS = 64
# So many programs take turns at the tokens of a span as its results are merged.
_MERGING_PROGRAMS = 8


class Split(NamedTuple):
    programs: int
    """The most that share the context of one span."""
    keys: int
    """Each takes a multiple of this, which is a multiple of any tile's keys."""


@triton.jit
def _span_end(span, ends, count):
    """Its last token sees furthest. Padding, which has no tokens, sees nothing."""
    return tl.load(ends + tl.load(span + 1) + count - 1, mask=count > 0, other=0)


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    out,
    partial_out,
    partial_lse,
    q,
    keys,
    values,
    key_scales,
    value_scales,
    sinks,
    spans,
    ends,
    tables,
    table_stride,
    q_token_stride,
    q_head_stride,
    KV_HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    KEY: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAIL_CHANNELS: tl.constexpr,
    LEAST: tl.constexpr,
    SPLIT: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    DROPPED_BITS: tl.constexpr,
    IN_HARDWARE: tl.constexpr,
    UNIT: tl.constexpr,
    WIDEN: tl.constexpr,
):
    span, group = spans + tl.program_id(0) // GROUPS * 5, tl.program_id(0) % GROUPS
    kv_head = group // (GROUPS // KV_HEADS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    count, position = tl.load(span + 2), tl.load(span + 3)
    start, end = position * 0, position + count
    if ends is not None:
        end = _span_end(span, ends, count)
    if WINDOW > 0:
        start = tl.maximum(position - WINDOW + 1, 0)
    if SPLIT:
        share = (end - start + splits * LEAST - 1) // (splits * LEAST) * LEAST
        whole = end - start <= share
        start += split * share
        end = tl.minimum(end, start + share)
        if start >= end:
            return
    elif count == 0:
        return

    table = tables + tl.load(span) * table_stride
    first_token = tl.load(span + 1)
    rows, channels = tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    in_head = (channels < HEAD)[None, :]
    # Spare rows repeat the last token, so that none is left with nothing to see.
    offsets = tl.minimum(rows // GROUP, count - 1)
    tokens = (first_token + offsets).to(tl.int64)
    if ends is not None and not ONE_TOKEN:
        # As a distance, which the window needs too: a second comparison of positions would spill.
        least_distance = position + offsets + 1 - tl.load(ends + first_token + offsets)
    heads = group * GROUP + rows % GROUP
    q_rows = q + tokens * q_token_stride + heads * q_head_stride
    query = tl.load(q_rows[:, None] + channels[None, :], mask=in_head, other=0.0)
    if WIDEN:
        query = query.to(tl.float32)
    if KEY > HEAD:
        tail = HEAD + tl.arange(0, TAIL_CHANNELS)[None, :]
        query_tail = tl.load(q_rows[:, None] + tail, mask=tail < KEY, other=0.0).to(query.dtype)

    # Finite, since a row may see nothing of its first tile, and inf - inf is NaN.
    best = tl.full([ROWS], -1e30, tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    if sinks is not None:
        # As a key that came before all others, with a value of zero.
        sink = tl.load(sinks + heads).to(tl.float32) * 1.4426950408889634
        best = tl.where(split == 0, tl.maximum(sink, best), best)
        total += (split == 0).to(tl.float32)
    result = tl.full([ROWS, CHANNELS], 0.0, tl.float32)
    for tile in range(start, end, KEYS):
        # Past the end the last token is read again: what lies there is stale, and may be NaN.
        seen = tile + tl.arange(0, KEYS)
        read = tl.minimum(seen, end - 1)
        blocks = tl.load(table + read // BLOCK).to(tl.int64)
        vectors = (blocks * KV_HEADS + kv_head) * BLOCK + read % BLOCK
        slots = vectors * KEY
        # Spare channels wrap around, which needs no mask. The query is 0 there.
        places = slots[:, None] + (channels % HEAD)[None, :]
        k = tl.load(keys + places)
        v = k if values is None else tl.load(values + places)
        if key_scales is not None:
            k, v = from_fp8(k, DROPPED_BITS, IN_HARDWARE), from_fp8(v, DROPPED_BITS, IN_HARDWARE)
            k_scales = tl.load(key_scales + vectors)
            v_scales = k_scales if values is None else tl.load(value_scales + vectors)
        k, v = k.to(query.dtype), v.to(query.dtype)

        # Scores are kept in units of log 2, as exp2 is what the hardware has.
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if KEY > HEAD:
            k_tail = tl.load(keys + slots[:, None] + tail % KEY)
            if key_scales is not None:
                k_tail = from_fp8(k_tail, DROPPED_BITS, IN_HARDWARE)
            k_tail = tl.trans(k_tail.to(k.dtype))
            scores = tl.dot(query_tail, k_tail, scores, input_precision="ieee")
        if key_scales is not None:
            scores *= (k_scales * UNIT)[None, :]
        if SOFTCAP > 0:
            doubled = tl.minimum(scores * (2 * SCALE / SOFTCAP * 1.4426950408889634), 64.0)
            scores = (1 - 2 / (tl.exp2(doubled) + 1)) * (SOFTCAP * 1.4426950408889634)
        else:
            scores *= SCALE * 1.4426950408889634
        if ONE_TOKEN:
            visible = (seen < end)[None, :]
        else:
            distance = (position + offsets)[:, None] - seen[None, :]
            visible = distance >= (0 if ends is None else least_distance[:, None])
            if WINDOW > 0:
                visible &= distance < WINDOW
        scores = tl.where(visible, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        if key_scales is not None:
            weights *= v_scales[None, :]
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
        best = new_best

    if SPLIT:
        total = tl.maximum(total, 1.0)  # A row may see nothing of this share.
    result *= (UNIT / total)[:, None]
    used = rows < count * GROUP
    stored = used[:, None] & in_head
    out_places = ((tokens * (GROUPS * GROUP) + heads) * HEAD)[:, None] + channels[None, :]
    if SPLIT:
        if whole:
            tl.store(out + out_places, result.to(out.dtype.element_ty), mask=stored)
        else:
            # 32 bits suffice, as the host bounds these results, and 64 would cost registers.
            earlier = tl.load(span + 4)
            parts = ((earlier + rows // GROUP) * (GROUPS * GROUP) + heads) * splits + split
            tl.store(partial_lse + parts, best + tl.log2(total), mask=used)
            tl.store(partial_out + parts[:, None] * HEAD + channels[None, :], result, mask=stored)
    else:
        tl.store(out + out_places, result.to(out.dtype.element_ty), mask=stored)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out,
    partial_out,
    partial_lse,
    spans,
    ends,
    splits,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    LEAST: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
):
    span, head = spans + tl.program_id(0) * 5, tl.program_id(1)
    count, position = tl.load(span + 2), tl.load(span + 3)
    length = position + count
    if WINDOW > 0:
        length = tl.minimum(length, WINDOW + count - 1)
    if ends is not None:
        length += _span_end(span, ends, count) - position - count
    # As `_attend` shared the context out. A single program has stored the result itself.
    share = (length + splits * LEAST - 1) // (splits * LEAST) * LEAST
    if length <= share:
        return
    written = (length + share - 1) // share
    every, channels = tl.arange(0, MOST_SPLITS), tl.arange(0, CHANNELS)
    in_head = channels < HEAD
    first_token, earlier = tl.load(span + 1), tl.load(span + 4)
    for offset in range(tl.program_id(2), count, tl.num_programs(2)):
        first = ((earlier + offset) * HEADS + head) * splits
        lse = tl.load(partial_lse + first + every, mask=every < written, other=float("-inf"))
        best = tl.max(lse, 0)
        total = tl.sum(tl.exp2(lse - best), 0)
        sums = tl.full([8, CHANNELS], 0.0, tl.float32)
        for step in range(0, written, 8):
            some = step + tl.arange(0, 8)
            parts, live = first + some, some < written
            weights = tl.exp2(tl.load(partial_lse + parts, mask=live, other=float("-inf")) - best)
            places = parts[:, None] * HEAD + channels[None, :]
            part = tl.load(partial_out + places, mask=live[:, None] & in_head[None, :], other=0.0)
            sums += part * weights[:, None]
        row = (first_token + offset).to(tl.int64) * HEADS + head
        result = tl.sum(sums, 0) / total
        tl.store(out + row * HEAD + channels, result.to(out.dtype.element_ty), mask=in_head)


def attend(
    layer: LayerSpec,
    tile: Tile,
    q: Tensor,
    cache: Cache,
    sinks: Tensor | None,
    spans: Spans,
    ends: Tensor | None,
    tables: Tensor,
    out: Tensor,
    split: Split | None,
) -> None:
    """Fill the spans' rows of `out`."""
    size, group = value_size(layer), heads_per_program(layer)
    channels, splits = max(16, padded_size(size)), split.programs if split else 1
    partial_out = partial_lse = None
    if split is not None:
        # A single program never writes them, but the same kernel should serve it.
        parts = spans.tokens * layer.heads * splits if splits > 1 else 1
        partial_out = q.new_empty(parts, size, dtype=torch.float32)
        partial_lse = q.new_empty(parts, dtype=torch.float32)
    shared = {
        "HEAD": size,
        "WINDOW": layer.window or 0,
        "CHANNELS": channels,
        "LEAST": split and split.keys,
    }
    _attend[len(spans.table) * (layer.heads // group), splits](
        out,
        partial_out,
        partial_lse,
        q,
        cache.keys,
        cache.values,
        cache.key_scales,
        cache.value_scales,
        sinks,
        spans.table,
        ends,
        tables,
        tables.stride(0),
        q.stride(0),
        q.stride(1),
        KV_HEADS=layer.kv_heads,
        GROUPS=layer.heads // group,
        GROUP=group,
        KEY=layer.head_size,
        TAIL_CHANNELS=max(16, padded_size(layer.head_size - size)),
        SCALE=float(layer.scale),
        SOFTCAP=float(layer.softcap or 0),
        BLOCK=cache.keys.shape[2],
        ROWS=tile.rows,
        KEYS=tile.keys,
        SPLIT=split is not None,
        ONE_TOKEN=spans.longest_span == 1,
        DROPPED_BITS=cache.fp8 and cache.fp8.dropped_bits,
        IN_HARDWARE=cache.fp8 and cache.fp8.in_hardware,
        UNIT=cache.fp8.unit if cache.fp8 else 1.0,
        # The interpreter multiplies bfloat16 matrices as if they held integers.
        WIDEN=q.dtype == torch.bfloat16 and triton.knobs.runtime.interpret,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **shared,
    )
    if splits > 1:
        _merge[len(spans.table), layer.heads, min(spans.longest_span, _MERGING_PROGRAMS)](
            out,
            partial_out,
            partial_lse,
            spans.table,
            ends,
            splits,
            HEADS=layer.heads,
            MOST_SPLITS=MOST_SPLITS,
            num_warps=1 if channels <= 256 else 4,
            **shared,
        )
