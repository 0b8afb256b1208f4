# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Each row times its own expert's matrix, in one launch whose shape the routing does not change.

A program takes some rows of one expert and some of its outputs. The grid is large enough for any
routing, and spare programs return at once, so a graph reads only the experts that were chosen.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_triton._tiles import padded_size

# Rows, outputs and inputs of a tile. With few rows an expert, the time goes to reading its matrix.
_FEW_ROWS, _MANY_ROWS = (16, 64, 128), (64, 128, 32)
_FLOAT32 = (16, 64, 32)


@triton.jit
def _expert_linear(
    out,
    x,
    matrices,
    bias,
    order,
    starts,
    EXPERTS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDEN: tl.constexpr,
):
    tile = tl.program_id(1)
    experts = tl.arange(0, PADDED_EXPERTS)
    firsts = tl.load(starts + experts, experts < EXPERTS, other=0)
    ends = tl.load(starts + experts + 1, experts < EXPERTS, other=0)
    tiles = (ends - firsts + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return

    first = tl.load(starts + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS
    end = tl.load(starts + expert + 1)
    places = first + tl.arange(0, ROWS)
    # Spare rows and columns repeat others, which needs no mask.
    rows = tl.load(order + tl.minimum(places, end - 1))
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    matrix_rows = expert.to(tl.int64) * OUT + columns % OUT
    depth = tl.arange(0, DEPTH)
    lefts = x + rows[:, None] * IN + depth[None, :]
    rights = matrices + matrix_rows[None, :] * IN + depth[:, None]
    result = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for done in range(0, IN, DEPTH):
        inside = done + depth < IN
        left = tl.load(lefts + done, inside[None, :], other=0.0)
        right = tl.load(rights + done, inside[:, None], other=0.0)
        if WIDEN:
            left, right = left.to(tl.float32), right.to(tl.float32)
        result = tl.dot(left, right, result, input_precision="ieee")
    if bias is not None:
        result += tl.load(bias + matrix_rows).to(tl.float32)[None, :]
    stored = (places < end)[:, None] & (columns < OUT)[None, :]
    tl.store(out + rows[:, None] * OUT + columns[None, :], result.to(out.dtype.element_ty), stored)


def expert_linear(
    x: Tensor, matrices: Tensor, bias: Tensor | None, order: Tensor, starts: Tensor
) -> Tensor:
    """Expert e has the rows `order[starts[e] : starts[e + 1]]`, of `x` and of the result."""
    experts, outputs, inputs = matrices.shape
    tile = _FEW_ROWS if len(x) <= _FEW_ROWS[0] * experts else _MANY_ROWS
    rows, columns, depth = _FLOAT32 if x.dtype == torch.float32 else tile
    out = x.new_empty(len(x), outputs)
    # Each expert may end in a tile that is not full.
    _expert_linear[-(-outputs // columns), min(len(x), len(x) // rows + experts)](
        out,
        x.contiguous(),
        matrices,
        bias,
        order,
        starts,
        EXPERTS=experts,
        OUT=outputs,
        IN=inputs,
        PADDED_EXPERTS=padded_size(experts),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        # The interpreter multiplies bfloat16 matrices as if they held integers.
        WIDEN=x.dtype == torch.bfloat16 and triton.knobs.runtime.interpret,
    )
    return out
