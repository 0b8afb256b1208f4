"""The tensor layouts of GPTQ, AWQ, compressed-tensors, FP8 and FP4. A matrix is `[N, K]`."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import CodeType, PackedFormat, PackedRows, PackedValues
from engine.models.checkpoints.codes import bit_fields, offset_binary
from engine.models.checkpoints.packed import common_group_size
from engine.models.checkpoints.quantized.scheme import Scheme
from engine.models.checkpoints.quantized.tensors import RawTensor

Matrix = tuple[tuple[int, ...], PackedRows]
"""Its shape, and all its rows."""

FLOATS = ("F32", "F16", "BF16")
_SCALE_TYPES: dict[str, Any] = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}
_INTEGER_CODES: dict[int, CodeType] = {4: "uint4", 8: "uint8"}
# AWQ packs eight outputs into an int32. This is the nibble that holds each.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class LayoutError(Exception):
    """Tensors do not fit their format. The message completes "The weights have ..."."""


def check(tensor: RawTensor, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
    """Checks the dtype and the shape. Without `shapes`, any with two or more axes passes."""
    fits = tensor.shape in shapes if shapes else len(tensor.shape) > 1
    if tensor.dtype not in dtypes or not fits or not tensor.size:
        raise _layout_error(tensor)


def gptq(
    scheme: Scheme, qweight: RawTensor, scales: RawTensor, zeros: RawTensor, g_idx: RawTensor | None
) -> Matrix:
    """`qweight` is `[K * bits / 32, N]`, `scales` `[groups, N]`, and `qzeros` packed along N."""
    groups, outputs = _two_axes(scales, FLOATS)
    bits = _two_axes(zeros, ("I32",))[1] * 32 // outputs
    if bits not in _INTEGER_CODES:
        raise _layout_error(zeros)
    check(zeros, ("I32",), (groups, outputs * bits // 32))
    check(qweight, ("I32",), (_two_axes(qweight, ("I32",))[0], outputs))
    inputs = qweight.shape[0] * 32 // bits
    grouping = _Grouping.of(g_idx, inputs, groups, scheme.group_size)
    shift, top = int(scheme.zero_points_less_one), (1 << bits) - 1
    # From the tensor, since the configuration's `sym` may be overridden layer by layer.
    symmetric = (bit_fields(zeros.mapped(), bits) == (1 << (bits - 1)) - shift).all()
    format = grouping.format(_INTEGER_CODES[bits], scales, bool(symmetric))

    def read(start: int, stop: int) -> PackedValues:
        points = None
        if not symmetric:
            points = (_unpack_outputs(zeros.mapped(), bits, start, stop).T + shift) & top
        codes = bit_fields(qweight.mapped()[:, start:stop].T, bits)
        return grouping.values(
            format, codes, scales.floats(scales.mapped()[:, start:stop].T), points
        )

    return (outputs, inputs), PackedRows(format=format, rows=outputs, read=read)


def awq(qweight: RawTensor, scales: RawTensor, zeros: RawTensor) -> Matrix:
    """`qweight` is `[K, N / 8]`, `scales` `[groups, N]`, and `qzeros` packed as `qweight` is."""
    groups, outputs = _two_axes(scales, FLOATS)
    inputs, width = _two_axes(qweight, ("I32",))
    if width * 8 != outputs or inputs % groups:
        raise _layout_error(qweight)
    check(zeros, ("I32",), (groups, width))
    format = _format("uint4", inputs // groups, scales, symmetric=False)

    def read(start: int, stop: int) -> PackedValues:
        codes, points = (
            _unpack_outputs(tensor.mapped(), 4, start, stop, _AWQ_ORDER).T
            for tensor in (qweight, zeros)
        )
        return PackedValues(
            format=format,
            codes=np.ascontiguousarray(codes),
            scales=scales.floats(scales.mapped()[:, start:stop].T),
            zero_points=points,
        )

    return (outputs, inputs), PackedRows(format=format, rows=outputs, read=read)


def packed_integers(
    bits: int,
    qweight: RawTensor,
    scales: RawTensor,
    zeros: RawTensor | None,
    g_idx: RawTensor | None,
) -> Matrix:
    """compressed-tensors: codes `[N, K * bits / 32]`, scales `[N, groups]`, zeros along N."""
    outputs, width = _two_axes(qweight, ("I32",))
    inputs, groups = width * 32 // bits, scales.shape[1] if len(scales.shape) > 1 else 1
    check(scales, FLOATS, (outputs, groups), (1,), ())
    if zeros:
        check(zeros, ("I32",), (-(-outputs * bits // 32), groups))
    grouping = _Grouping.of(g_idx, inputs, groups)
    format = grouping.format(_INTEGER_CODES[bits], scales, symmetric=zeros is None)

    def read(start: int, stop: int) -> PackedValues:
        codes = bit_fields(qweight.mapped()[start:stop], bits)
        own = np.broadcast_to(scales.mapped(), (outputs, groups))[start:stop]
        points = _unpack_outputs(zeros.mapped().T, bits, start, stop).T if zeros else None
        return grouping.values(format, codes, scales.floats(own), points)

    return (outputs, inputs), PackedRows(format=format, rows=outputs, read=read)


def scaled_bytes(
    scheme: Scheme, codes: RawTensor, scales: RawTensor, zeros: RawTensor | None
) -> Matrix:
    """int8 or FP8 `[..., N, K]`, with a scale for each matrix, row, group or block."""
    check(codes, ("I8",) if zeros else ("I8", "F8_E4M3"))
    check(scales, tuple(_SCALE_TYPES), scales.shape)
    if zeros:
        check(zeros, ("I8",), scales.shape)
    *leading, outputs, inputs = codes.shape
    height, width = _scale_block(scheme, codes, scales)
    down, size = -(-outputs // height), math.gcd(width, inputs)
    is_integer = codes.dtype == "I8"
    format = _format("uint8" if is_integer else "e4m3", size, scales, symmetric=zeros is None)

    def read(start: int, stop: int) -> PackedValues:
        matrix, row = np.divmod(np.arange(start, stop), outputs)
        where = np.ix_(matrix * down + row // height, np.arange(0, inputs, size) // width)

        def own(tensor: RawTensor) -> NDArray[Any]:
            part: NDArray[Any] = tensor.mapped().reshape(math.prod(leading) * down, -1)[where]
            return part

        stored = codes.mapped().reshape(-1, inputs)[start:stop]
        return PackedValues(
            format=format,
            codes=offset_binary(stored) if is_integer else stored,
            scales=scales.floats(own(scales)),
            zero_points=offset_binary(own(zeros)) if zeros else None,
        )

    return codes.shape, PackedRows(format=format, rows=math.prod(leading) * outputs, read=read)


def fp4(
    pairs: RawTensor,
    scales: RawTensor,
    global_scale: RawTensor | None = None,
    divides: bool = False,
) -> Matrix:
    """MXFP4 or NVFP4: two codes a byte, and scales `[..., N, groups]`. NVFP4 has a global scale."""
    check(scales, ("F8_E4M3",) if global_scale else ("U8", "F8_E8M0"))
    if global_scale:
        check(global_scale, FLOATS, (1,), ())
    *leading, groups = scales.shape
    size, rows = 16 if global_scale else 32, math.prod(leading)
    check(pairs, ("U8",), (*leading, groups * size // 2), (*leading, groups, size // 2))
    format = PackedFormat(
        codes="e2m1",
        group_size=size,
        scale_type=_SCALE_TYPES[scales.dtype],
        super_group_size=groups * size if global_scale else None,
    )

    def read(start: int, stop: int) -> PackedValues:
        global_scales = None
        if global_scale:
            value = global_scale.floats(global_scale.mapped().reshape(1, 1))
            global_scales = (np.reciprocal(value) if divides else value).repeat(
                stop - start, axis=0
            )
        return PackedValues(
            format=format,
            codes=bit_fields(pairs.mapped().reshape(rows, -1)[start:stop], 4),
            scales=scales.floats(scales.mapped().reshape(rows, -1)[start:stop]),
            super_scales=global_scales,
        )

    return (*leading, groups * size), PackedRows(format=format, rows=rows, read=read)


@dataclass(frozen=True)
class _Grouping:
    """Sorts the inputs by `g_idx` (act-order), and splits unequal groups into equal ones."""

    size: int
    groups: NDArray[Any]
    """The stored group that each of the equal ones is part of."""
    order: NDArray[np.int32] | None = None

    @classmethod
    def of(
        cls, g_idx: RawTensor | None, inputs: int, count: int, stated_size: int | None = None
    ) -> "_Grouping":
        if g_idx:
            check(g_idx, ("I32", "I64"), (inputs,))
            groups = g_idx.mapped()
            if groups.min() < 0 or groups.max() >= count:
                raise LayoutError(f"{g_idx.name} with groups that have no scale")
        elif stated_size and -(-inputs // stated_size) == count:
            groups = np.arange(inputs) // stated_size
        elif inputs % count:
            raise LayoutError(f"{count} scales for {inputs} inputs")
        else:
            return cls(inputs // count, np.arange(count))
        order = None
        if (np.diff(groups) < 0).any():
            order = groups.argsort(kind="stable").astype(np.int32)
            groups = groups[order]
        size = common_group_size(groups)
        return cls(size, groups[::size].copy(), order)

    def format(self, codes: CodeType, scales: RawTensor, symmetric: bool) -> PackedFormat:
        return replace(
            _format(codes, self.size, scales, symmetric), permuted=self.order is not None
        )

    def values(
        self,
        format: PackedFormat,
        codes: NDArray[np.uint8],
        scales: NDArray[np.float32],
        zero_points: NDArray[Any] | None,
    ) -> PackedValues:
        return PackedValues(
            format=format,
            codes=codes if self.order is None else codes.take(self.order, axis=1),
            scales=scales[:, self.groups],
            zero_points=None if zero_points is None else zero_points[:, self.groups],
            input_order=self.order,
        )


def _format(codes: CodeType, group_size: int, scales: RawTensor, symmetric: bool) -> PackedFormat:
    return PackedFormat(
        codes=codes,
        group_size=group_size,
        scale_type=_SCALE_TYPES[scales.dtype],
        shift="symmetric" if symmetric else "zero_points",
    )


def _unpack_outputs(
    qweight: NDArray[Any], bits: int, start: int, stop: int, order: list[int] | None = None
) -> NDArray[np.uint8]:
    """Unpacks outputs `start` to `stop` from int32s that are packed along the second axis."""
    count = 32 // bits
    fields = bit_fields(qweight[:, start // count : -(-stop // count)], bits)
    if order:
        fields = fields.reshape(-1, count).take(order, axis=1).reshape(fields.shape)
    return fields[:, start % count : start % count + stop - start]


def _scale_block(scheme: Scheme, codes: RawTensor, scales: RawTensor) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    *leading, outputs, inputs = codes.shape
    grid = scales.shape[len(leading) :]
    if grid[1::2] == (1, 1):  # ModelOpt keeps the axes that run within a block.
        grid = grid[::2]
    if list(scales.shape[: len(leading)]) == leading:
        for height, width in scheme.blocks:
            if grid == (-(-outputs // height), -(-inputs // width)):
                return height, width
        if grid in ((), (1,), (1, 1)):
            return outputs, inputs
        if grid == (outputs,):
            return 1, inputs
        if len(grid) == 2 and grid[0] == outputs and inputs % grid[1] == 0:
            return 1, inputs // grid[1]
    raise LayoutError(f"{scales.name} as {list(scales.shape)} for a weight of {list(codes.shape)}")


def _two_axes(tensor: RawTensor, dtypes: tuple[str, ...]) -> tuple[int, int]:
    check(tensor, dtypes)
    if len(tensor.shape) != 2:
        raise _layout_error(tensor)
    return tensor.shape[0], tensor.shape[1]


def _layout_error(tensor: RawTensor) -> LayoutError:
    return LayoutError(
        f"{tensor.name} as {tensor.dtype} {list(tensor.shape)}, which does not fit their format"
    )
