# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The products that the vendor's BLAS lacks: with quantized weights, with experts, or with both.

A program takes some rows, of one expert if there are experts, and some of the outputs. The grid is
large enough for any routing, and spare programs return at once, so a graph reads only the experts
that were chosen. Where that gives too few programs, several share the inputs (split-K).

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
from engine_triton._tiles import padded_size

# Enough to fill a GPU. A packed tile has fewer bytes in flight, so it takes more of them.
_PLAIN_PROGRAMS, _PACKED_PROGRAMS = 256, 512
_LEAST_SPLIT_INPUTS = 512
_SUMMED_VALUES = 512
_UNPACKED = dict.fromkeys(("scales", "row_scales", "CODES", "SCALE_TYPE", "GROUPS", "ZERO_POINTS"))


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
    ROUND_BITS: tl.constexpr,
    WIDEN: tl.constexpr,
):
    tile, split = tl.program_id(1), tl.program_id(2)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    # Spare columns repeat others, which needs no mask.
    matrix_rows = columns % OUT
    if starts is None:
        rows = tile * ROWS + tl.arange(0, ROWS)
        real = rows < count
    else:
        experts = tl.arange(0, PADDED_EXPERTS)
        firsts = tl.load(starts + experts, experts < EXPERTS, other=0)
        ends = tl.load(starts + experts + 1, experts < EXPERTS, other=0)
        tiles = (ends - firsts + ROWS - 1) // ROWS
        earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        first = tl.load(starts + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS
        places = first + tl.arange(0, ROWS)
        real = places < tl.load(starts + expert + 1)
        rows = tl.load(order + places, real, other=0)
        matrix_rows += expert * OUT

    rows = rows.to(tl.int64)
    depth = tl.arange(0, DEPTH)
    rights = x + rows[None, :] // REPEATS * IN + depth[:, None]
    result = tl.full([COLUMNS, ROWS], 0.0, tl.float32)
    last = tl.minimum((split + 1) * split_steps, (IN + DEPTH - 1) // DEPTH)
    for step in range(split * split_steps, last):
        inside = (step * DEPTH + depth < IN) | (IN % DEPTH == 0)
        right = tl.load(rights + step * DEPTH, inside[:, None] & real[None, :], other=0.0)
        if CODES is None:
            lefts = matrix + matrix_rows[:, None].to(tl.int64) * IN + depth[None, :]
            left = tl.load(lefts + step * DEPTH, inside[None, :], other=0.0)
        else:
            left = dequantized_tile(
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
        if ROUND_BITS:
            rounded = (left.to(tl.int32, bitcast=True) + 0x8000) >> 16
            left = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
        if WIDEN:
            right = right.to(tl.float32)
        result = tl.dot(left.to(right.dtype), right, result, input_precision="ieee")

    if row_scales is not None:
        result *= tl.load(row_scales + matrix_rows)[:, None]
    if bias is not None:
        result += tl.load(bias + matrix_rows, split == 0, other=0.0).to(tl.float32)[:, None]
    stored = real[None, :] & (columns < OUT)[:, None]
    offsets = rows[None, :] * OUT + columns[:, None]
    if tl.num_programs(2) == 1:
        tl.store(out + offsets, result.to(out.dtype.element_ty), stored)
    else:
        tl.store(partials + split * count * OUT + offsets, result, stored)


@triton.jit(do_not_specialize=["size", "splits"])
def _sum_splits(out, partials, size, splits, VALUES: tl.constexpr):
    """In a fixed order, unlike atomic additions, so that a result can be reproduced."""
    places = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    total = tl.full([VALUES], 0.0, tl.float32)
    for split in range(splits):
        total += tl.load(partials + split * size + places, places < size, other=0.0)
    tl.store(out + places, total.to(out.dtype.element_ty), places < size)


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
    weights: dict[str, Any] = {"matrix": matrix, **_UNPACKED}
    packed = isinstance(matrix, PackedMatrix)
    if isinstance(matrix, PackedMatrix):
        weights = matrix.kernel_arguments()
    tile = tile_for(architecture, x.dtype == torch.float32, packed, count, experts)
    if triton.knobs.runtime.interpret and outputs > 256:
        tile = tile._replace(columns=1024)  # The interpreter's time goes with the programs.
    # Each expert may end in a tile that is not full.
    row_tiles = min(count, (count - 1) // tile.rows + experts)

    # Counted in the narrowest tile, so that a step that is split has a smaller one that is too.
    programs = row_tiles * -(-outputs // 64)
    wanted = (_PACKED_PROGRAMS if packed else _PLAIN_PROGRAMS) // programs
    steps = -(-inputs // tile.depth)
    split_steps = -(-steps // max(1, min(wanted, inputs // _LEAST_SPLIT_INPUTS)))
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
        PADDED_EXPERTS=padded_size(experts),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        # Triton's own rounding to bfloat16 takes five instructions there, mostly for NaN.
        ROUND_BITS=packed and x.dtype == torch.bfloat16 and architecture.startswith("gfx"),
        # The interpreter multiplies bfloat16 matrices as if they held integers.
        WIDEN=x.dtype == torch.bfloat16 and triton.knobs.runtime.interpret,
        num_warps=tile.warps,
    )
    if splits > 1:
        size = out.numel()
        _sum_splits[(-(-size // _SUMMED_VALUES),)](out, partials, size, splits, _SUMMED_VALUES)
    return out
