# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Causal attention over the paged cache, `[blocks, kv_heads, block_size, head_size]`.

The host cuts a batch into spans: some consecutive new tokens of one sequence. A program takes one
span and one KV head. Its rows are each of the span's tokens with each query head of that KV head,
so that keys and values are read once for the group, and decoding too uses the matrix units. Very
wide heads leave registers for fewer rows, so several programs then divide a KV head's query heads.

A latent layer has no cache of values. They are the first HEAD channels of its keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.contract import LayerSpec
from engine_triton._tiles import Tile, heads_per_program, padded_size, value_size

MOST_SPLITS = 64
LEAST_SPLIT_TOKENS = 128


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    out,
    partial_out,
    partial_lse,
    q,
    keys,
    values,
    sinks,
    spans,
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
    WIDEN: tl.constexpr,
):
    span, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    kv_head = group // (GROUPS // KV_HEADS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    count, position = tl.load(spans + span * 4 + 2), tl.load(spans + span * 4 + 3)
    start, end = position * 0, position + count
    if WINDOW > 0:
        start = tl.maximum(position - WINDOW + 1, 0)
    if SPLIT:
        share = (end - start + splits * LEAST - 1) // (splits * LEAST) * LEAST
        whole = end - start <= share
        start += split * share
        end = tl.minimum(end, start + share)
        if start >= end:
            return

    table = tables + tl.load(spans + span * 4) * table_stride
    first_token = tl.load(spans + span * 4 + 1)
    rows, channels = tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    in_head = (channels < HEAD)[None, :]
    # Spare rows repeat the last token, so that none is left with nothing to see.
    offsets = tl.minimum(rows // GROUP, count - 1)
    tokens = (first_token + offsets).to(tl.int64)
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
        slots = ((blocks * KV_HEADS + kv_head) * BLOCK + read % BLOCK) * KEY
        # Spare channels wrap around, which needs no mask. The query is 0 there.
        places = slots[:, None] + (channels % HEAD)[None, :]
        k = tl.load(keys + places)
        v = k if values is None else tl.load(values + places)
        if WIDEN:
            k, v = k.to(tl.float32), v.to(tl.float32)

        # Scores are kept in units of log 2, as exp2 is what the hardware has.
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if KEY > HEAD:
            k_tail = tl.load(keys + slots[:, None] + tail % KEY).to(k.dtype)
            scores = tl.dot(query_tail, tl.trans(k_tail), scores, input_precision="ieee")
        if SOFTCAP > 0:
            doubled = tl.minimum(scores * (2 * SCALE / SOFTCAP * 1.4426950408889634), 64.0)
            scores = (1 - 2 / (tl.exp2(doubled) + 1)) * (SOFTCAP * 1.4426950408889634)
        else:
            scores *= SCALE * 1.4426950408889634
        if SPLIT:
            visible = (seen < end)[None, :]
        else:
            distance = (position + offsets)[:, None] - seen[None, :]
            visible = distance >= 0
            if WINDOW > 0:
                visible &= distance < WINDOW
        scores = tl.where(visible, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
        best = new_best

    result *= (1 / total)[:, None]
    used = rows < count * GROUP
    stored = used[:, None] & in_head
    out_places = ((tokens * (GROUPS * GROUP) + heads) * HEAD)[:, None] + channels[None, :]
    if SPLIT:
        if whole:
            tl.store(out + out_places, result.to(out.dtype.element_ty), mask=stored)
        else:
            parts = (span.to(tl.int64) * (GROUPS * GROUP) + heads) * splits + split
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
    splits,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    LEAST: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
):
    span, head = tl.program_id(0), tl.program_id(1)
    length = tl.load(spans + span * 4 + 3) + 1
    if WINDOW > 0:
        length = tl.minimum(length, WINDOW)
    # As `_attend` shared the context out. A single program has stored the result itself.
    share = (length + splits * LEAST - 1) // (splits * LEAST) * LEAST
    written = (length + share - 1) // share
    if written == 1:
        return
    first = (span.to(tl.int64) * HEADS + head) * splits
    every = tl.arange(0, MOST_SPLITS)
    lse = tl.load(partial_lse + first + every, mask=every < written, other=float("-inf"))
    best = tl.max(lse, 0)
    total = tl.sum(tl.exp2(lse - best), 0)

    channels = tl.arange(0, CHANNELS)
    in_head = channels < HEAD
    sums = tl.full([8, CHANNELS], 0.0, tl.float32)
    for step in range(0, written, 8):
        some = step + tl.arange(0, 8)
        parts, live = first + some, some < written
        weights = tl.exp2(tl.load(partial_lse + parts, mask=live, other=float("-inf")) - best)
        places = parts[:, None] * HEAD + channels[None, :]
        part = tl.load(partial_out + places, mask=live[:, None] & in_head[None, :], other=0.0)
        sums += part * weights[:, None]
    row = tl.load(spans + span * 4 + 1).to(tl.int64) * HEADS + head
    result = tl.sum(sums, 0) / total
    tl.store(out + row * HEAD + channels, result.to(out.dtype.element_ty), mask=in_head)


def attend(
    layer: LayerSpec,
    tile: Tile,
    q: Tensor,
    cache: tuple[Tensor, ...],
    sinks: Tensor | None,
    spans: Tensor,
    tables: Tensor,
    out: Tensor,
    splits: int | None = None,
) -> None:
    """Fill the spans' rows of `out`. A span is (row of `tables`, first token, tokens, position).

    With `splits`, each span has one token, and up to that many programs share its context.
    """
    size, group = value_size(layer), heads_per_program(layer)
    channels = max(16, padded_size(size))
    partial_out = partial_lse = None
    if splits is not None:
        parts = len(spans) * layer.heads * splits
        partial_out = q.new_empty(parts, size, dtype=torch.float32)
        partial_lse = q.new_empty(parts, dtype=torch.float32)
    shared = {
        "HEAD": size,
        "WINDOW": layer.window or 0,
        "CHANNELS": channels,
        "LEAST": LEAST_SPLIT_TOKENS,
    }
    _attend[len(spans) * (layer.heads // group), splits or 1](
        out,
        partial_out,
        partial_lse,
        q,
        cache[0],
        None if layer.latent_size else cache[1],
        sinks,
        spans,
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
        BLOCK=cache[0].shape[2],
        ROWS=tile.rows,
        KEYS=tile.keys,
        SPLIT=splits is not None,
        # The interpreter multiplies bfloat16 matrices as if they held integers.
        WIDEN=q.dtype == torch.bfloat16 and triton.knobs.runtime.interpret,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **shared,
    )
    if splits is not None and splits > 1:
        _merge[len(spans), layer.heads](
            out,
            partial_out,
            partial_lse,
            spans,
            splits,
            HEADS=layer.heads,
            MOST_SPLITS=MOST_SPLITS,
            num_warps=1 if channels <= 256 else 4,
            **shared,
        )
