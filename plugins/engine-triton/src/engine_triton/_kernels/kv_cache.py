# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""One layer's KV cache: the kernel that writes it, and its FP8 formats.

In FP8 each key and each value is scaled so that its largest magnitude is the format's largest
number. So nothing saturates, and a model needs no calibrated scales.

Triton has no E4M3 type on NVIDIA GPUs before Ada, and gfx942's hardware has another E4M3 (fnuz).
So the cache holds bytes, which are converted with integer arithmetic by way of float16: E5M2 is its
upper byte, and E4M3 shifted left by 7 is a float16 of 1/256 the value, subnormals included.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine_triton._kernels.rows import rows_per_program
from engine_triton._tiles import next_power_of_2


class Fp8(NamedTuple):
    dropped_bits: int
    """The low bits of a float16's significand that the format lacks."""
    max_value: float
    """The format's largest number, with its bits read as a float16."""
    in_hardware: bool = False
    """The GPU has a conversion instruction, whose result is not scaled by 1/256."""

    @property
    def unit(self) -> float:
        """Turns the largest result of `from_fp8` into 1."""
        return 1 / (448 if self.in_hardware else self.max_value)


def fp8_format(kv_cache_dtype: str, architecture: str) -> Fp8:
    if kv_cache_dtype == "fp8_e5m2":
        return Fp8(dropped_bits=8, max_value=57344.0)
    ada_or_later = architecture.startswith("sm_") and int(architecture[3:]) >= 89
    return Fp8(dropped_bits=7, max_value=448 / 256, in_hardware=ada_or_later)


class Cache(NamedTuple):
    keys: Tensor
    """`[blocks, kv_heads, block_size, head_size]`"""
    values: Tensor | None
    """The same. A latent layer has none."""
    key_scales: Tensor | None = None
    """In FP8: `[blocks, kv_heads, block_size]`, each key's largest magnitude as float32."""
    value_scales: Tensor | None = None
    fp8: Fp8 | None = None


@triton.jit
def from_fp8(codes, DROPPED_BITS: tl.constexpr, IN_HARDWARE: tl.constexpr):
    if IN_HARDWARE:
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.int16) << DROPPED_BITS
        if DROPPED_BITS == 7:
            bits &= ~0x4000  # The sign was extended into the exponent's top bit.
        numbers = bits.to(tl.float16, bitcast=True)
    return numbers


@triton.jit
def _to_fp8(x, DROPPED_BITS: tl.constexpr, FP8_MAX: tl.constexpr):
    """The codes, rounded to nearest even, and each row's scale."""
    x = x.to(tl.float32)
    # `max` ignores NaN. The sum makes the scale NaN if any number is not finite.
    scales = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) + tl.sum(x * 0.0, 1)
    scaled = (x * (FP8_MAX / scales)[:, None]).to(tl.float16)
    bits = scaled.to(tl.int16, bitcast=True).to(tl.int32)
    magnitude = bits & 0x7FFF
    magnitude += (1 << (DROPPED_BITS - 1)) - 1 + ((magnitude >> DROPPED_BITS) & 1)
    return ((magnitude >> DROPPED_BITS) | ((bits >> 8) & 0x80)).to(tl.int8), scales


@triton.jit(do_not_specialize=["count"])
def _write_kv(
    keys,
    values,
    key_scales,
    value_scales,
    k,
    v,
    slots,
    count,
    k_token_stride,
    k_head_stride,
    v_token_stride,
    v_head_stride,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DROPPED_BITS: tl.constexpr,
    FP8_MAX: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens, heads, row_mask = (rows // HEADS).to(tl.int64), rows % HEADS, rows < count
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = row_mask[:, None] & (columns < HEAD_SIZE)
    slot = tl.load(slots + tokens, mask=row_mask, other=0)
    vectors = ((slot // BLOCK_SIZE).to(tl.int64) * HEADS + heads) * BLOCK_SIZE + slot % BLOCK_SIZE
    offsets = vectors[:, None] * HEAD_SIZE + columns
    k_rows = k + tokens * k_token_stride + heads * k_head_stride
    key = tl.load(k_rows[:, None] + columns, mask, other=0.0)
    if values is not None:
        v_rows = v + tokens * v_token_stride + heads * v_head_stride
        value = tl.load(v_rows[:, None] + columns, mask, other=0.0)
        if value_scales is not None:
            value, scales = _to_fp8(value, DROPPED_BITS, FP8_MAX)
            tl.store(value_scales + vectors, scales, row_mask)
        tl.store(values + offsets, value, mask)
    if key_scales is not None:
        key, scales = _to_fp8(key, DROPPED_BITS, FP8_MAX)
        tl.store(key_scales + vectors, scales, row_mask)
    tl.store(keys + offsets, key, mask)


def write_kv(k: Tensor, v: Tensor, cache: Cache, slots: Tensor) -> None:
    tokens, heads, head_size = k.shape
    columns = next_power_of_2(head_size)
    rows = rows_per_program(columns)
    _write_kv[(-(-tokens * heads // rows),)](
        cache.keys,
        cache.values,
        cache.key_scales,
        cache.value_scales,
        k,
        v,
        slots,
        tokens * heads,
        *k.stride()[:2],
        *v.stride()[:2],
        HEADS=heads,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=cache.keys.shape[2],
        ROWS=rows,
        COLUMNS=columns,
        DROPPED_BITS=cache.fp8 and cache.fp8.dropped_bits,
        FP8_MAX=cache.fp8 and cache.fp8.max_value,
    )
