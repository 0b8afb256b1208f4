# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Attention over the paged cache, `[blocks, kv_heads, block_size, head_size]`.

The host cuts a batch into query blocks: consecutive new tokens of one sequence. A program takes one
query block and one KV head. It has a row for each token and each query head of the GQA group, so
keys and values are read once for the group, and decode uses the matrix units too. Very wide heads
leave registers for fewer rows, so a group is then divided among several programs.

With few query blocks, each context is split among several programs (split-KV, as in
Flash-Decoding), and a second kernel merges their results.

A latent (MLA) layer has no value cache. Its values are the first HEAD_SIZE channels of its keys,
and the other channels of a key are its rope part.

`ends` is `Batch.attention_ends` in a bidirectional layer. It is None in a causal one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.contract import LayerSpec
from engine_triton._kernels.kv_cache import Cache, from_fp8
from engine_triton._query_blocks import QueryBlocks
from engine_triton._tiles import Tile, heads_per_program, next_power_of_2, value_size

MAX_SPLITS = 64
# The programs that divide a query block's tokens in `_merge`.
_MERGE_PROGRAMS = 8


class Split(NamedTuple):
    programs: int
    """The most splits of one query block's context."""
    keys: int
    """A split's length is a multiple of this, which is a multiple of any tile's keys."""


@triton.jit
def _visible_end(q_block, ends, count):
    """The end of the keys that the last token sees, which sees furthest. 0 for padding."""
    return tl.load(ends + tl.load(q_block + 1) + count - 1, mask=count > 0, other=0)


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
    q_blocks,
    ends,
    tables,
    table_stride,
    q_token_stride,
    q_head_stride,
    KV_HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROPE_CHANNELS: tl.constexpr,
    MIN_KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    DROPPED_BITS: tl.constexpr,
    IN_HARDWARE: tl.constexpr,
    UNIT: tl.constexpr,
    UPCAST: tl.constexpr,
):
    q_block, group = q_blocks + tl.program_id(0) // GROUPS * 5, tl.program_id(0) % GROUPS
    kv_head = group // (GROUPS // KV_HEADS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    count, position = tl.load(q_block + 2), tl.load(q_block + 3)
    start, end = position * 0, position + count
    if ends is not None:
        end = _visible_end(q_block, ends, count)
    if WINDOW > 0:
        start = tl.maximum(position - WINDOW + 1, 0)
    if SPLIT:
        split_len = (end - start + splits * MIN_KEYS - 1) // (splits * MIN_KEYS) * MIN_KEYS
        unsplit = end - start <= split_len
        start += split * split_len
        end = tl.minimum(end, start + split_len)
        if start >= end:
            return
    elif count == 0:
        return

    table = tables + tl.load(q_block) * table_stride
    first_token = tl.load(q_block + 1)
    rows, channels = tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    in_head = (channels < HEAD_SIZE)[None, :]
    # Padding rows repeat the last token, so that no row is fully masked.
    offsets = tl.minimum(rows // GROUP, count - 1)
    tokens = (first_token + offsets).to(tl.int64)
    if ends is not None and not ONE_TOKEN:
        # As a distance, which the window needs too: a second comparison of positions would spill.
        min_distance = position + offsets + 1 - tl.load(ends + first_token + offsets)
    heads = group * GROUP + rows % GROUP
    q_rows = q + tokens * q_token_stride + heads * q_head_stride
    query = tl.load(q_rows[:, None] + channels[None, :], mask=in_head, other=0.0)
    if UPCAST:
        query = query.to(tl.float32)
    if KEY_SIZE > HEAD_SIZE:
        rope = HEAD_SIZE + tl.arange(0, ROPE_CHANNELS)[None, :]
        q_rope = tl.load(q_rows[:, None] + rope, mask=rope < KEY_SIZE, other=0.0).to(query.dtype)

    # Finite, since a row's first tile may be fully masked, and inf - inf is NaN.
    row_max = tl.full([ROWS], -1e30, tl.float32)
    row_sum = tl.full([ROWS], 0.0, tl.float32)
    if sinks is not None:
        # As a key that came before all others, with a value of zero.
        sink = tl.load(sinks + heads).to(tl.float32) * 1.4426950408889634
        row_max = tl.where(split == 0, tl.maximum(sink, row_max), row_max)
        row_sum += (split == 0).to(tl.float32)
    acc = tl.full([ROWS, CHANNELS], 0.0, tl.float32)
    for tile in range(start, end, TILE_KEYS):
        # Past the end the last token is read again: what lies there is stale, and may be NaN.
        key_positions = tile + tl.arange(0, TILE_KEYS)
        read_positions = tl.minimum(key_positions, end - 1)
        blocks = tl.load(table + read_positions // BLOCK_SIZE).to(tl.int64)
        vectors = (blocks * KV_HEADS + kv_head) * BLOCK_SIZE + read_positions % BLOCK_SIZE
        slots = vectors * KEY_SIZE
        # Padding channels wrap around, which needs no mask. The query is 0 there.
        kv_offsets = slots[:, None] + (channels % HEAD_SIZE)[None, :]
        k = tl.load(keys + kv_offsets)
        v = k if values is None else tl.load(values + kv_offsets)
        if key_scales is not None:
            k, v = from_fp8(k, DROPPED_BITS, IN_HARDWARE), from_fp8(v, DROPPED_BITS, IN_HARDWARE)
            k_scales = tl.load(key_scales + vectors)
            v_scales = k_scales if values is None else tl.load(value_scales + vectors)
        k, v = k.to(query.dtype), v.to(query.dtype)

        # Scores are kept in units of log 2, as exp2 is what the hardware has.
        scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        if KEY_SIZE > HEAD_SIZE:
            k_rope = tl.load(keys + slots[:, None] + rope % KEY_SIZE)
            if key_scales is not None:
                k_rope = from_fp8(k_rope, DROPPED_BITS, IN_HARDWARE)
            k_rope = tl.trans(k_rope.to(k.dtype))
            scores = tl.dot(q_rope, k_rope, scores, input_precision="ieee")
        if key_scales is not None:
            scores *= (k_scales * UNIT)[None, :]
        if SOFTCAP > 0:
            doubled = tl.minimum(scores * (2 * SCALE / SOFTCAP * 1.4426950408889634), 64.0)
            scores = (1 - 2 / (tl.exp2(doubled) + 1)) * (SOFTCAP * 1.4426950408889634)
        else:
            scores *= SCALE * 1.4426950408889634
        if ONE_TOKEN:
            visible = (key_positions < end)[None, :]
        else:
            distance = (position + offsets)[:, None] - key_positions[None, :]
            visible = distance >= (0 if ends is None else min_distance[:, None])
            if WINDOW > 0:
                visible &= distance < WINDOW
        scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        if key_scales is not None:
            probs *= v_scales[None, :]
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max

    if SPLIT:
        row_sum = tl.maximum(row_sum, 1.0)  # A row may be fully masked in this split.
    acc *= (UNIT / row_sum)[:, None]
    row_mask = rows < count * GROUP
    out_mask = row_mask[:, None] & in_head
    out_offsets = ((tokens * (GROUPS * GROUP) + heads) * HEAD_SIZE)[:, None] + channels[None, :]
    if SPLIT:
        if unsplit:
            tl.store(out + out_offsets, acc.to(out.dtype.element_ty), mask=out_mask)
        else:
            # 32 bits suffice, as the host bounds these results, and 64 would cost registers.
            tokens_before = tl.load(q_block + 4)
            parts = ((tokens_before + rows // GROUP) * (GROUPS * GROUP) + heads) * splits + split
            tl.store(partial_lse + parts, row_max + tl.log2(row_sum), mask=row_mask)
            tl.store(
                partial_out + parts[:, None] * HEAD_SIZE + channels[None, :], acc, mask=out_mask
            )
    else:
        tl.store(out + out_offsets, acc.to(out.dtype.element_ty), mask=out_mask)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out,
    partial_out,
    partial_lse,
    q_blocks,
    ends,
    splits,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    MIN_KEYS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    q_block, head = q_blocks + tl.program_id(0) * 5, tl.program_id(1)
    count, position = tl.load(q_block + 2), tl.load(q_block + 3)
    length = position + count
    if WINDOW > 0:
        length = tl.minimum(length, WINDOW + count - 1)
    if ends is not None:
        length += _visible_end(q_block, ends, count) - position - count
    # The same splits as in `_attend`, which stores the result itself if there is only one.
    split_len = (length + splits * MIN_KEYS - 1) // (splits * MIN_KEYS) * MIN_KEYS
    if length <= split_len:
        return
    written = (length + split_len - 1) // split_len
    all_splits, channels = tl.arange(0, MAX_SPLITS), tl.arange(0, CHANNELS)
    in_head = channels < HEAD_SIZE
    first_token, tokens_before = tl.load(q_block + 1), tl.load(q_block + 4)
    for offset in range(tl.program_id(2), count, tl.num_programs(2)):
        first = ((tokens_before + offset) * HEADS + head) * splits
        lse = tl.load(
            partial_lse + first + all_splits, mask=all_splits < written, other=float("-inf")
        )
        max_lse = tl.max(lse, 0)
        total = tl.sum(tl.exp2(lse - max_lse), 0)
        acc = tl.full([8, CHANNELS], 0.0, tl.float32)
        for step in range(0, written, 8):
            step_splits = step + tl.arange(0, 8)
            parts, valid = first + step_splits, step_splits < written
            weights = tl.exp2(
                tl.load(partial_lse + parts, mask=valid, other=float("-inf")) - max_lse
            )
            offsets = parts[:, None] * HEAD_SIZE + channels[None, :]
            part = tl.load(partial_out + offsets, mask=valid[:, None] & in_head[None, :], other=0.0)
            acc += part * weights[:, None]
        row = (first_token + offset).to(tl.int64) * HEADS + head
        result = tl.sum(acc, 0) / total
        tl.store(out + row * HEAD_SIZE + channels, result.to(out.dtype.element_ty), mask=in_head)


def attend(
    layer: LayerSpec,
    tile: Tile,
    q: Tensor,
    cache: Cache,
    sinks: Tensor | None,
    q_blocks: QueryBlocks,
    ends: Tensor | None,
    tables: Tensor,
    out: Tensor,
    split: Split | None,
) -> None:
    """Write the query blocks' rows of `out`."""
    size, group = value_size(layer), heads_per_program(layer)
    channels, splits = max(16, next_power_of_2(size)), split.programs if split else 1
    partial_out = partial_lse = None
    if split is not None:
        # Unused with one split, but passed so that the same compiled kernel serves.
        parts = q_blocks.tokens * layer.heads * splits if splits > 1 else 1
        partial_out = q.new_empty(parts, size, dtype=torch.float32)
        partial_lse = q.new_empty(parts, dtype=torch.float32)
    constants = {
        "HEAD_SIZE": size,
        "WINDOW": layer.window or 0,
        "CHANNELS": channels,
        "MIN_KEYS": split and split.keys,
    }
    _attend[len(q_blocks.table) * (layer.heads // group), splits](
        out,
        partial_out,
        partial_lse,
        q,
        cache.keys,
        cache.values,
        cache.key_scales,
        cache.value_scales,
        sinks,
        q_blocks.table,
        ends,
        tables,
        tables.stride(0),
        q.stride(0),
        q.stride(1),
        KV_HEADS=layer.kv_heads,
        GROUPS=layer.heads // group,
        GROUP=group,
        KEY_SIZE=layer.head_size,
        ROPE_CHANNELS=max(16, next_power_of_2(layer.head_size - size)),
        SCALE=float(layer.scale),
        SOFTCAP=float(layer.softcap or 0),
        BLOCK_SIZE=cache.keys.shape[2],
        ROWS=tile.rows,
        TILE_KEYS=tile.keys,
        SPLIT=split is not None,
        ONE_TOKEN=q_blocks.max_tokens == 1,
        DROPPED_BITS=cache.fp8 and cache.fp8.dropped_bits,
        IN_HARDWARE=cache.fp8 and cache.fp8.in_hardware,
        UNIT=cache.fp8.unit if cache.fp8 else 1.0,
        # The interpreter multiplies bfloat16 matrices as if they held integers.
        UPCAST=q.dtype == torch.bfloat16 and triton.knobs.runtime.interpret,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **constants,
    )
    if splits > 1:
        _merge[len(q_blocks.table), layer.heads, min(q_blocks.max_tokens, _MERGE_PROGRAMS)](
            out,
            partial_out,
            partial_lse,
            q_blocks.table,
            ends,
            splits,
            HEADS=layer.heads,
            MAX_SPLITS=MAX_SPLITS,
            num_warps=1 if channels <= 256 else 4,
            **constants,
        )
