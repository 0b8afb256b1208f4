# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The row-wise kernels: RMSNorm, rope and gated activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.contract import Activation
from engine_triton._tiles import next_power_of_2

# A program takes as many rows as make this many elements: 16 bytes a thread at 16 bits.
_ELEMENTS_PER_PROGRAM = 1024


def rows_per_program(columns: int) -> int:
    return max(1, _ELEMENTS_PER_PROGRAM // columns)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    out,
    total,
    x,
    residual,
    weight,
    count,
    token_stride,
    head_stride,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < count)[:, None] & (columns < WIDTH)
    x_rows = x + (rows // HEADS).to(tl.int64) * token_stride + rows % HEADS * head_stride
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns
    values = tl.load(x_rows[:, None] + columns, mask, other=0.0).to(tl.float32)
    gain = tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    if ADD:
        values += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
        tl.store(total + offsets, values.to(total.dtype.element_ty), mask)
    normed = values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + EPS)[:, None]
    tl.store(out + offsets, (normed * gain).to(out.dtype.element_ty), mask)


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    x = _dense_rows(x)
    width = x.shape[-1]
    by_head = x if x.dim() == 3 else x.view(-1, 1, width)
    tokens, heads, _ = by_head.shape
    out = x.new_empty(x.shape)
    total = x if residual is None else torch.empty_like(out)
    columns = next_power_of_2(width)
    rows = rows_per_program(columns)
    _rms_norm[(-(-tokens * heads // rows),)](
        out,
        total,
        x,
        None if residual is None else residual.contiguous(),
        weight,
        tokens * heads,
        by_head.stride(0),
        by_head.stride(1) if heads > 1 else 0,
        EPS=eps,
        HEADS=heads,
        WIDTH=width,
        ADD=residual is not None,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=4 if columns <= 2048 else 8,
    )
    return out, total


@triton.jit
def _rotate(
    out,
    x,
    cos,
    sin,
    rows,
    count,
    token_stride,
    head_stride,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tokens = (rows // HEADS).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    row_mask = (tokens < count)[:, None]
    mask = row_mask & (columns < HALF)
    source = x + (tokens * token_stride + rows % HEADS * head_stride)[:, None] + columns
    target = out + rows.to(tl.int64)[:, None] * HEAD_SIZE + columns
    angles = tokens[:, None] * (2 * HALF) + columns
    c = tl.load(cos + angles, mask, other=0.0).to(tl.float32)
    s = tl.load(sin + angles, mask, other=0.0).to(tl.float32)
    first = tl.load(source, mask, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask, other=0.0).to(tl.float32)
    tl.store(target, (first * c - second * s).to(out.dtype.element_ty), mask)
    tl.store(target + HALF, (second * c + first * s).to(out.dtype.element_ty), mask)
    for rest in tl.static_range(2 * HALF, HEAD_SIZE, COLUMNS):
        unrotated = row_mask & (columns < HEAD_SIZE - rest)
        tl.store(target + rest, tl.load(source + rest, unrotated), unrotated)


@triton.jit(do_not_specialize=["count"])
def _rope(
    q_out,
    k_out,
    q,
    k,
    cos,
    sin,
    count,
    q_stride,
    q_head_stride,
    k_stride,
    k_head_stride,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    first = tl.program_id(0) * ROWS
    rows = first + tl.arange(0, ROWS)
    _rotate(
        q_out, q, cos, sin, rows, count, q_stride, q_head_stride, Q_HEADS, HEAD_SIZE, HALF, COLUMNS
    )
    if first < count * K_HEADS:
        _rotate(
            k_out,
            k,
            cos,
            sin,
            rows,
            count,
            k_stride,
            k_head_stride,
            K_HEADS,
            HEAD_SIZE,
            HALF,
            COLUMNS,
        )


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = _dense_rows(q), _dense_rows(k)
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    tokens, q_heads, head_size = q.shape
    half = cos.shape[1] // 2
    columns = next_power_of_2(half)
    rows = rows_per_program(columns)
    _rope[(-(-tokens * max(q_heads, k.shape[1]) // rows),)](
        q_out,
        k_out,
        q,
        k,
        cos.contiguous(),
        sin.contiguous(),
        tokens,
        *q.stride()[:2],
        *k.stride()[:2],
        Q_HEADS=q_heads,
        K_HEADS=k.shape[1],
        HEAD_SIZE=head_size,
        HALF=half,
        ROWS=rows,
        COLUMNS=columns,
    )
    return q_out, k_out


@triton.jit(do_not_specialize=["count"])
def _gated_activation(
    out,
    x,
    count,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < count) & (columns < WIDTH)
    gates = x + rows * (2 * WIDTH) + columns
    gate = tl.load(gates, mask, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask, other=0.0).to(tl.float32)
    if KIND == "relu":
        active = tl.maximum(gate, 0.0)
    elif KIND == "gelu":
        active = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    else:
        logit = gate
        if KIND == "gelu_tanh":
            # (1 + tanh(y)) / 2 is the sigmoid of 2y.
            logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
        active = gate / (1 + tl.exp(tl.minimum(-logit, 80.0)))
    tl.store(out + rows * WIDTH + columns, (active * up).to(out.dtype.element_ty), mask)


def gated_activation(x: Tensor, kind: Activation) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    count = out.numel() // width
    columns = min(next_power_of_2(width), _ELEMENTS_PER_PROGRAM)
    rows = rows_per_program(columns)
    _gated_activation[-(-count // rows), -(-width // columns)](
        out, x.contiguous(), count, KIND=kind, WIDTH=width, ROWS=rows, COLUMNS=columns
    )
    return out
