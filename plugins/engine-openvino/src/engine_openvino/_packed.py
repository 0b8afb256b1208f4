"""Weights that are stored quantized, with the same codes in OpenVINO's types.

Its kernels compute `scale * (code - zero point)` from codes of 4 or 8 bits and float32 scales.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import PackedFormat, PackedRows, PackedValues
from engine_openvino._matrix import Matrix, Run
from engine_openvino._openvino import Node, opset, ov

_BITS = {"uint4": 4, "uint5": 5, "uint6": 6, "uint8": 8, "e2m1": 4}
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
# The kernels give wrong results for a group that straddles their blocks of columns.
_LARGEST_GROUP = 128
_CODES_PER_READ = 1 << 21


def bits(runs: Sequence[PackedRows]) -> int:
    return max(_BITS[run.format.codes] for run in runs)


def matrix(runs: Sequence[PackedRows], width: int) -> Matrix:
    result = []
    for group in same_format(runs):
        order = group[0].read(0, 1).input_order if group[0].format.permuted else None
        values = unpacked(group, (sum(run.rows for run in group), width))
        result.append(Run(values, None if order is None else order.copy()))
    return result


def same_format(runs: Sequence[PackedRows]) -> list[list[PackedRows]]:
    """Groups consecutive runs that can share a constant. A permuted run stays alone."""

    def key(index: int) -> object:
        stored = runs[index].format
        return index if stored.permuted else (stored.codes, stored.group_size, stored.shift)

    return [[runs[index] for index in group] for _, group in groupby(range(len(runs)), key)]


def cut(runs: Sequence[PackedRows], size: int) -> list[list[PackedRows]]:
    """Splits the runs into matrices of `size` rows."""
    pieces: list[list[PackedRows]] = [[] for _ in range(sum(run.rows for run in runs) // size)]
    row = 0
    for run in runs:
        start = 0
        while start < run.rows:
            count = min(run.rows - start, size - row % size)
            read = partial(_read_from, run, start)
            pieces[row // size].append(replace(run, rows=count, read=read))
            start, row = start + count, row + count
    return pieces


def _read_from(run: PackedRows, first: int, start: int, stop: int) -> PackedValues:
    return run.read(first + start, first + stop)


def as_integers(run: PackedRows) -> PackedRows:
    """FP4 as the same values in 8-bit integers, for a kernel that takes only those."""
    if run.format.codes != "e2m1":
        return run
    stored = replace(run.format, codes="uint8")
    codes = (_DOUBLED_E2M1 + 128).astype(np.uint8)

    def read(start: int, stop: int) -> PackedValues:
        values = run.read(start, stop)
        halves = values.scales * np.float32(0.5)
        return replace(values, format=stored, codes=codes[values.codes], scales=halves)

    return replace(run, format=stored, read=read)


def unpacked(runs: Sequence[PackedRows], shape: tuple[int, ...]) -> Node:
    """Runs of one format as constants, followed by the nodes that unpack them to `shape`."""
    stored, width = runs[0].format, shape[-1]
    code_type = _code_type(stored)
    size = width if stored.group_size == width else math.gcd(stored.group_size, _LARGEST_GROUP)
    grouped = [*shape[:-1], width // size] if size < width else shape[:-1]
    tensors = [ov.Tensor(code_type, [*grouped, size]), ov.Tensor(ov.Type.f32, [*grouped, 1])]
    if stored.shift != "symmetric":
        zero_type = ov.Type.f32 if stored.shift == "offsets" else ov.Type.u8
        tensors.append(ov.Tensor(zero_type, [*grouped, 1]))
    rows, start = sum(run.rows for run in runs), 0
    for values in _chunks(runs, width):
        codes, *factors = _converted(values)
        stop = start + len(codes)
        if code_type.bitwidth == 4:
            codes = codes[:, ::2] & 15 | codes[:, 1::2] << 4
        tensors[0].data.view(np.uint8).reshape(rows, -1)[start:stop] = codes
        for tensor, factor in zip(tensors[1:], factors, strict=True):
            tensor.data.reshape(rows, -1)[start:stop] = factor.repeat(stored.group_size // size, 1)
        start = stop
    levels, scales, *zero = (ov.op.Constant(tensor, shared_memory=True) for tensor in tensors)
    result = opset.convert(levels, ov.Type.f32)
    if stored.shift == "zero_points":
        result = opset.subtract(result, opset.convert(*zero, ov.Type.f32))
    elif stored.shift == "offsets":
        result = opset.subtract(result, *zero)
    result = opset.multiply(result, scales)
    if size == width:
        return result
    return opset.reshape(result, list(shape), special_zero=False)


def _code_type(stored: PackedFormat) -> Any:
    if stored.codes == "e2m1":
        return ov.Type.f4e2m1
    signed, unsigned = (
        (ov.Type.i4, ov.Type.u4) if stored.codes == "uint4" else (ov.Type.i8, ov.Type.u8)
    )
    return signed if stored.shift == "symmetric" else unsigned


def _chunks(runs: Sequence[PackedRows], width: int) -> Iterator[PackedValues]:
    step = max(1, _CODES_PER_READ // width)
    for run in runs:
        for start in range(0, run.rows, step):
            yield run.read(start, min(start + step, run.rows))


def _converted(values: PackedValues) -> tuple[NDArray[Any], ...]:
    """The codes, the scales and any zero points."""
    stored, codes, scales = values.format, values.codes, values.group_scales()
    if values.zero_points is not None:
        return codes, scales, values.zero_points
    if (offsets := values.group_offsets()) is not None:
        # No zero point gives an offset under a scale of 0, so such a group gets codes of 0.
        if (flat := scales == 0).any():
            codes = codes * ~flat.repeat(stored.group_size, axis=1)
            scales = np.where(flat, np.float32(1), scales)
        return codes, scales, -offsets / scales
    if stored.codes == "e2m1":
        return codes, scales
    # The subtraction wraps around to the two's complement.
    return codes - np.uint8(2 ** (_BITS[stored.codes] - 1)), scales
