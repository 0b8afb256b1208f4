"""The one form in which a plugin gets a matrix that is stored quantized. Since 1.1.

Core converts every file format to it without rounding. A weight is `scale * (code - zero point)`,
or `scale * code + offset`, where a run of `group_size` inputs of one row shares all but the code.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

CodeType = Literal["uint4", "uint5", "uint6", "uint8", "e2m1", "e4m3"]
"""Unsigned integers, or the bits of a float: FP4, or FP8 as in `torch.float8_e4m3fn`.

Later releases may add values. A worker gets only those that it lists in `PackedSupport.codes`."""


@dataclass(frozen=True, kw_only=True)
class PackedFormat:
    """What is known of packed rows before they are read."""

    codes: CodeType
    group_size: int
    """Divides the inputs. It equals them where a row, or the whole matrix, has one scale."""
    scale_type: Literal["float32", "float16", "bfloat16", "e4m3", "e8m0", "int8"]
    """A type that holds `scales` and `offsets` exactly. `e8m0` is a power of two."""
    shift: Literal["symmetric", "zero_points", "offsets"] = "symmetric"
    """Symmetric integers have the zero point `2 ** (bits - 1)`. Floats are symmetric about 0."""
    super_group_size: int | None = None
    """If set, scales have two levels, as in K-quants and NVFP4: each run of this many inputs has a
    factor for its scales, and one for its offsets. It is a multiple of `group_size` and divides the
    inputs. Float16 holds these factors exactly if `scale_type` is `int8`."""
    permuted: bool = False
    """Whether there is an `input_order`."""


@dataclass(frozen=True, kw_only=True)
class PackedValues:
    """R rows of K inputs. The arrays may be views that are not contiguous: do not write to them."""

    format: PackedFormat
    codes: NDArray[np.uint8]
    """`[R, K]`, one code in the low bits of each byte, for the plugin to pack as it likes."""
    scales: NDArray[np.float32]
    """`[R, K / group_size]`. Scales may be negative or 0."""
    zero_points: NDArray[np.uint8] | None = None
    """Shaped like `scales`, if `shift` is `zero_points`. Within the range of the codes."""
    offsets: NDArray[np.float32] | None = None
    """Shaped like `scales`, if `shift` is `offsets`."""
    super_scales: NDArray[np.float32] | None = None
    """`[R, K / super_group_size]`, if the format has that size."""
    super_offsets: NDArray[np.float32] | None = None
    """Shaped like `super_scales`. None counts as 1."""
    input_order: NDArray[np.int32] | None = None
    """`[K]`: column j of `codes` multiplies the input `input_order[j]`, as in GPTQ's `desc_act`."""

    def group_scales(self) -> NDArray[np.float32]:
        """`scales` times `super_scales`, for a plugin that keeps one level of them in float32."""
        return _product(self.scales, self.super_scales)

    def group_offsets(self) -> NDArray[np.float32] | None:
        """`offsets` times `super_offsets`."""
        return None if self.offsets is None else _product(self.offsets, self.super_offsets)


@dataclass(frozen=True, kw_only=True)
class PackedRows:
    """Consecutive rows of a weight that have one format and, if permuted, one `input_order`."""

    format: PackedFormat
    rows: int
    read: Callable[[int, int], PackedValues]
    """`read(start, stop)` gives those rows, counted from the first of this run. Read a large
    weight a few million codes at a time."""


@dataclass(frozen=True, kw_only=True)
class PackedSupport:
    """Formats that a worker keeps packed, whatever their scales' type, levels and zero points."""

    codes: tuple[CodeType, ...]
    group_multiple: int = 1
    """Only a `group_size` that is a multiple of this."""
    offsets: bool = False
    """Also formats with offsets."""
    permuted: bool = False
    """Also permuted ones."""

    def covers(self, format: PackedFormat) -> bool:
        """Whether core may hand the worker a weight in that format."""
        return (
            format.codes in self.codes
            and format.group_size % self.group_multiple == 0
            and (self.offsets or format.shift != "offsets")
            and (self.permuted or not format.permuted)
        )


def _product(
    values: NDArray[np.float32], factors: NDArray[np.float32] | None
) -> NDArray[np.float32]:
    if factors is None:
        return values
    return values * factors.repeat(values.shape[1] // factors.shape[1], axis=1)
