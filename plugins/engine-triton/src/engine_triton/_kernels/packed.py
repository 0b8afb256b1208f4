# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="assignment, misc"
"""The memory layout of a quantized matrix, and how a tile of it is dequantized.

Inputs come in blocks of 128, and all rows of a block lie together, so a tile is contiguous in
memory. A row of a block is W words, and field i of word j is the code of input `i * W + j`. So the
fields i of all words are a *plane* of W consecutive inputs, which elementwise ops alone unpack.
Triton runs those in the registers of the matrix instruction. It also prefetches only loads of 32
bits or more a thread, which is why the scales are held in words too.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_triton._formats import BLOCK_INPUTS

_BLOCK = tl.constexpr(BLOCK_INPUTS)
_DEQUANTIZED_ROWS = 64
# Only some GPUs convert FP4 or FP8. So a code's sign, exponent and mantissa go to these bits of a
# float32, which is then too small by the difference of the exponents' biases.
_E2M1_BITS, _E4M3_BITS = tl.constexpr(0x81C00000 - (1 << 32)), tl.constexpr(0x87F00000 - (1 << 32))


class Layout(NamedTuple):
    codes: str
    """A `CodeType`."""
    scale_type: str
    """As in `PackedFormat`, but not int8."""
    groups: int
    """In a block. Each has whole planes."""
    zero_points: bool


class PackedMatrix(NamedTuple):
    """`[out, in]` or `[E, out, in]`, with R rows in all."""

    shape: tuple[int, ...]
    layout: Layout
    words: Tensor
    """int32 `[blocks, R, W]`"""
    scales: Tensor
    """int32 `[blocks, S, R]`: a block's scales, and then a byte for each zero point."""
    row_scales: Tensor | None
    """float32 `[R]`: a second factor, as in NVFP4."""

    def kernel_arguments(self) -> dict[str, Any]:
        tensors = {"matrix": self.words, "scales": self.scales, "row_scales": self.row_scales}
        return tensors | {name.upper(): value for name, value in self.layout._asdict().items()}


@triton.jit
def dequantized_tile(
    matrix,
    scales,
    rows,
    block,
    ALL_ROWS: tl.constexpr,
    CODES: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    GROUPS: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
):
    """Float32 `[len(rows), 128]`, without the rows' own scales."""
    BITS: tl.constexpr = 4 if CODES == "uint4" or CODES == "e2m1" else 8
    PLANES: tl.constexpr = 32 // BITS
    SCALE_BITS: tl.constexpr = (
        32 if SCALE_TYPE == "float32" else 8 if SCALE_TYPE == "e4m3" or SCALE_TYPE == "e8m0" else 16
    )
    SCALE_WORDS: tl.constexpr = (GROUPS * (SCALE_BITS + 8 * ZERO_POINTS) + 31) // 32
    first_row = tl.cast(block, tl.int64) * ALL_ROWS
    matrix += first_row * (_BLOCK // PLANES)
    words = tl.load(matrix + rows[:, None] * (_BLOCK // PLANES) + tl.arange(0, _BLOCK // PLANES))
    scales += first_row * SCALE_WORDS + rows[:, None]

    planes = ()
    for group in tl.static_range(GROUPS):
        scale = tl.load(scales + group * SCALE_BITS // 32 * ALL_ROWS) >> (group * SCALE_BITS % 32)
        if SCALE_TYPE == "float16":
            scale = scale.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        elif SCALE_TYPE == "e4m3":
            scale = (scale << 24 >> 4 & _E4M3_BITS).to(tl.float32, bitcast=True) * 2.0**120
        elif SCALE_TYPE == "e8m0":
            scale = tl.maximum((scale & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
        else:
            scale = (scale << (32 - SCALE_BITS)).to(tl.float32, bitcast=True)
        if ZERO_POINTS:
            zero = tl.load(scales + (GROUPS * SCALE_BITS + group * 8) // 32 * ALL_ROWS)
            offset = scale * (zero >> ((GROUPS * SCALE_BITS + group * 8) % 32) & 255)
        else:
            offset = scale * (1 << (BITS - 1))
        for field in tl.static_range(32 * group // GROUPS, 32 * (group + 1) // GROUPS, BITS):
            if CODES == "e2m1":
                unscaled = (words << (28 - field) >> 6 & _E2M1_BITS).to(tl.float32, bitcast=True)
                planes += (unscaled * 2.0**126 * scale,)
            elif CODES == "e4m3":
                unscaled = (words << (24 - field) >> 4 & _E4M3_BITS).to(tl.float32, bitcast=True)
                planes += (unscaled * 2.0**120 * scale,)
            else:
                # Masked but not shifted, and read as a subnormal, a code is scaled by a power of 2.
                half = words if field < 16 else words >> 16
                unscaled = (half & (((1 << BITS) - 1) << field % 16)).to(tl.float32, bitcast=True)
                planes += (unscaled * 2.0**127 * (scale * 2.0 ** (22 - field % 16)) - offset,)
    if BITS == 4:
        planes = (
            tl.join(planes[0], planes[4]),
            tl.join(planes[1], planes[5]),
            tl.join(planes[2], planes[6]),
            tl.join(planes[3], planes[7]),
        )
    joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    by_word = tl.reshape(joined, [rows.shape[0], _BLOCK // PLANES, PLANES])
    return tl.reshape(tl.permute(by_word, [0, 2, 1]), [rows.shape[0], _BLOCK])


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def _dequantize(
    out,
    ids,
    count,
    matrix,
    scales,
    row_scales,
    CODES: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    GROUPS: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    ALL_ROWS: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
):
    out_rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, block = tl.load(ids + out_rows, out_rows < count, other=0), tl.program_id(1)
    values = dequantized_tile(
        matrix, scales, rows, block, ALL_ROWS, CODES, SCALE_TYPE, GROUPS, ZERO_POINTS
    )
    if row_scales is not None:
        values *= tl.load(row_scales + rows)[:, None]
    inputs = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    store_mask = (out_rows < count)[:, None] & (inputs < IN)
    tl.store(out + out_rows[:, None] * IN + inputs, values.to(out.dtype.element_ty), store_mask)


def dequantize(matrix: PackedMatrix, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows at `ids`."""
    blocks, all_rows, _ = matrix.words.shape
    out = ids.new_empty(len(ids), matrix.shape[-1], dtype=dtype)
    _dequantize[-(-len(ids) // _DEQUANTIZED_ROWS), blocks](
        out,
        ids,
        len(ids),
        **matrix.kernel_arguments(),
        ALL_ROWS=all_rows,
        IN=matrix.shape[-1],
        ROWS=_DEQUANTIZED_ROWS,
    )
    return out
