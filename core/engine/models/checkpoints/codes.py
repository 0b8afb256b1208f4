"""The low-bit number formats of quantized files: FP4, FP8 and packed integers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def _float_table(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(
        np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits
    )
    bias = (1 << (exponent_bits - 1)) - 1
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    positive = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([positive, -positive]).astype(np.float32)


FLOAT_VALUES: dict[str, NDArray[np.float32]] = {
    "e2m1": _float_table(2, 1),
    "e4m3": np.where(np.arange(256) & 127 == 127, np.float32("nan"), _float_table(4, 3)),
    "e8m0": np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32),
}
"""The value of each bit pattern."""


def bit_fields(packed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Unpacks each element of the last axis into fields of 4 or 8 bits, the lowest first."""
    raw = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return raw
    # Splits both nibbles of a byte at once, which is several times faster than interleaving.
    wide = raw.astype(np.uint16)
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def offset_binary(signed: NDArray[Any]) -> NDArray[np.uint8]:
    """Signed bytes plus 128."""
    return signed.view(np.uint8) ^ np.uint8(128)
