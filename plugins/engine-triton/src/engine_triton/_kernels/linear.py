# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The matmuls that BLAS lacks: with quantized weights, grouped by expert, or both.

A program takes some rows, of one expert if there are experts, and some of the outputs. The grid is
large enough for any routing, and unused programs return at once, so a graph reads only the experts
that were chosen. Where that gives too few programs, the inputs are split among several (split-K).

The weights are the left operand, which Hopper can take from registers.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_triton._kernels.experts import Routing
from engine_triton._kernels.packed import PackedMatrix, dequantized_tile
from engine_triton._linear_tiles import tile_for
from engine_triton._tiles import next_power_of_2

# Enough to fill a GPU. A packed tile has fewer bytes in flight, so it takes more of them.
_UNQUANTIZED_PROGRAMS, _PACKED_PROGRAMS = 256, 512
_MIN_SPLIT_INPUTS = 512
_SUM_BLOCK = 512
_NO_PACKED_ARGUMENTS = dict.fromkeys(
    ("scales", "row_scales", "CODES", "SCALE_TYPE", "GROUPS", "ZERO_POINTS")
)


@triton.jit(do_not_specialize=["count", "split_steps"])
def _linear(
    out,
    partials,
    x,
    bias,
    order,
    starts,
    count,
    split_steps,
    matrix,
    scales,
    row_scales,
    CODES: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    GROUPS: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    REPEATS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MANUAL_ROUNDING: tl.constexpr,
    UPCAST: tl.constexpr,
):
    tile, split = tl.program_id(1), tl.program_id(2)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    # Padding columns repeat others, which needs no mask.
    matrix_rows = columns % OUT
    if starts is None:
        rows = tile * ROWS + tl.arange(0, ROWS)
        row_mask = rows < count
    else:
        experts = tl.arange(0, PADDED_EXPERTS)
        begins = tl.load(starts + experts, experts < EXPERTS, other=0)
        ends = tl.load(starts + experts + 1, experts < EXPERTS, other=0)
        tiles = (ends - begins + ROWS - 1) // ROWS
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        first = tl.load(starts + expert) + (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS
        sorted_rows = first + tl.arange(0, ROWS)
        row_mask = sorted_rows < tl.load(starts + expert + 1)
        rows = tl.load(order + sorted_rows, row_mask, other=0)
        matrix_rows += expert * OUT

    rows = rows.to(tl.int64)
    depth = tl.arange(0, DEPTH)
    x_ptrs = x + rows[None, :] // REPEATS * IN + depth[:, None]
    acc = tl.full([COLUMNS, ROWS], 0.0, tl.float32)
    last = tl.minimum((split + 1) * split_steps, (IN + DEPTH - 1) // DEPTH)
    for step in range(split * split_steps, last):
        depth_mask = (step * DEPTH + depth < IN) | (IN % DEPTH == 0)
        x_tile = tl.load(x_ptrs + step * DEPTH, depth_mask[:, None] & row_mask[None, :], other=0.0)
        if CODES is None:
            w_ptrs = matrix + matrix_rows[:, None].to(tl.int64) * IN + depth[None, :]
            w_tile = tl.load(w_ptrs + step * DEPTH, depth_mask[None, :], other=0.0)
        else:
            w_tile = dequantized_tile(
                matrix,
                scales,
                matrix_rows,
                step,
                EXPERTS * OUT,
                CODES,
                SCALE_TYPE,
                GROUPS,
                ZERO_POINTS,
            )
        if MANUAL_ROUNDING:
            rounded = (w_tile.to(tl.int32, bitcast=True) + 0x8000) >> 16
            w_tile = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
        if UPCAST:
            x_tile = x_tile.to(tl.float32)
        acc = tl.dot(w_tile.to(x_tile.dtype), x_tile, acc, input_precision="ieee")

    if row_scales is not None:
        acc *= tl.load(row_scales + matrix_rows)[:, None]
    if bias is not None:
        acc += tl.load(bias + matrix_rows, split == 0, other=0.0).to(tl.float32)[:, None]
    store_mask = row_mask[None, :] & (columns < OUT)[:, None]
    offsets = rows[None, :] * OUT + columns[:, None]
    if tl.num_programs(2) == 1:
        tl.store(out + offsets, acc.to(out.dtype.element_ty), store_mask)
    else:
        tl.store(partials + split * count * OUT + offsets, acc, store_mask)


@triton.jit(do_not_specialize=["size", "splits"])
def _sum_splits(out, partials, size, splits, VALUES: tl.constexpr):
    """In a fixed order, unlike atomic additions, so that a result can be reproduced."""
    offsets = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    total = tl.full([VALUES], 0.0, tl.float32)
    for split in range(splits):
        total += tl.load(partials + split * size + offsets, offsets < size, other=0.0)
    tl.store(out + offsets, total.to(out.dtype.element_ty), offsets < size)


def linear(
    architecture: str,
    x: Tensor,
    matrix: Tensor | PackedMatrix,
    bias: Tensor | None,
    routing: Routing | None = None,
) -> Tensor:
    """With a routing, `matrix` is a stack, and the result has a row for each token and choice.

    `x` then has those rows too, or one for each token.
    """
    *stack, outputs, inputs = matrix.shape
    experts, count = math.prod(stack), len(routing.order) if routing else len(x)
    weights: dict[str, Any] = {"matrix": matrix, **_NO_PACKED_ARGUMENTS}
    packed = isinstance(matrix, PackedMatrix)
    if isinstance(matrix, PackedMatrix):
        weights = matrix.kernel_arguments()
    tile = tile_for(architecture, x.dtype == torch.float32, packed, count, experts)
    if triton.knobs.runtime.interpret and outputs > 256:
        tile = tile._replace(columns=1024)  # The interpreter's time grows with programs.
    # Each expert may end in a tile that is not full.
    row_tiles = min(count, (count - 1) // tile.rows + experts)

    # Counted with the narrowest tile, so that if a step uses split-K, a warm-up step did too.
    programs = row_tiles * -(-outputs // 64)
    wanted = (_PACKED_PROGRAMS if packed else _UNQUANTIZED_PROGRAMS) // programs
    steps = -(-inputs // tile.depth)
    split_steps = -(-steps // max(1, min(wanted, inputs // _MIN_SPLIT_INPUTS)))
    splits = -(-steps // split_steps)

    out = x.new_empty(count, outputs)
    partials = x.new_empty((splits, count, outputs) if splits > 1 else 1, dtype=torch.float32)
    _linear[-(-outputs // tile.columns), row_tiles, splits](
        out,
        partials,
        x.contiguous(),
        bias,
        routing and routing.order,
        routing and routing.starts,
        count,
        split_steps,
        **weights,
        EXPERTS=experts,
        OUT=outputs,
        IN=inputs,
        REPEATS=count // len(x),
        PADDED_EXPERTS=next_power_of_2(experts),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        # On AMD, Triton's own rounding to bfloat16 takes five instructions, mostly for NaN.
        MANUAL_ROUNDING=packed and x.dtype == torch.bfloat16 and architecture.startswith("gfx"),
        # The interpreter multiplies bfloat16 matrices as if they held integers.
        UPCAST=x.dtype == torch.bfloat16 and triton.knobs.runtime.interpret,
        num_warps=tile.warps,
    )
    if splits > 1:
        size = out.numel()
        _sum_splits[(-(-size // _SUM_BLOCK),)](out, partials, size, splits, _SUM_BLOCK)
    return out
