"""Packs a quantized matrix: in its stored format, or quantized at load by `--quantization`.

The work is done on the device, a chunk of rows at a time.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine import sdk
from engine.contract import PackedFormat, PackedRows, PackedValues, Weight
from engine_triton._formats import BLOCK_INPUTS, CODE_BITS, quantization_bits
from engine_triton._kernels.packed import Layout, PackedMatrix, dequantize

_CHUNK_VALUES = 1 << 22
_SCALE_TYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
}


class Run(NamedTuple):
    """Consecutive rows that one launch multiplies."""

    matrix: PackedMatrix
    input_order: Tensor | None = None


class _Chunk(NamedTuple):
    """Some rows, with a scale and any zero point for each of `Layout.groups` in each block."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    row_scales: Tensor | None = None


def packed_runs(weight: Weight, device: sdk.TorchDevice) -> list[Run]:
    """Empty for a weight that is to be held in the activations' precision."""
    quantization, inputs = device.config.quantization, weight.shape[-1]
    merged = [list(runs) for _, runs in groupby(weight.packed or (), _format_and_order)]
    # Only `linear` can go run by run, or reorder its inputs.
    is_linear = len(weight.shape) == 2 and weight.role != "embedding"
    if merged and (is_linear or (len(merged) == 1 and not merged[0][0].format.permuted)):
        leading = None if is_linear else weight.shape[:-1]
        placed = (_as_stored(runs, leading, inputs, device.torch_device) for runs in merged)
        return [run._replace(matrix=_requantized(run.matrix, weight, device)) for run in placed]
    if not (bits := quantization_bits(quantization, weight.role, None)):
        return []
    rows = weight.read().reshape(-1, inputs)
    return [Run(_quantized(weight.shape, lambda a, b: rows[a:b].to(device.torch_device), bits))]


def _format_and_order(run: PackedRows) -> tuple[PackedFormat, bytes | None]:
    order = _input_order(run)
    return run.format, None if order is None else order.tobytes()


def _input_order(run: PackedRows) -> NDArray[Any] | None:
    return run.read(0, 1).input_order if run.format.permuted else None


def _as_stored(
    runs: Sequence[PackedRows], leading: tuple[int, ...] | None, inputs: int, device: torch.device
) -> Run:
    format = runs[0].format
    # Larger groups, and those that straddle blocks, are cut into ones that repeat their scale.
    size = (
        BLOCK_INPUTS if format.group_size == inputs else math.gcd(format.group_size, BLOCK_INPUTS)
    )
    padded = -(-inputs // BLOCK_INPUTS) * BLOCK_INPUTS
    groups = np.arange(0, padded, size).clip(max=inputs - 1) // format.group_size
    # A second level of scales is kept only as NVFP4 has it. Any other is multiplied out.
    has_row_scales = format.super_group_size == inputs and format.scale_type != "int8"
    keeps_scale_type = has_row_scales or (
        format.super_group_size is None and format.scale_type != "int8"
    )
    scale_type = format.scale_type if keeps_scale_type else "float32"
    layout = Layout(format.codes, scale_type, BLOCK_INPUTS // size, format.shift == "zero_points")

    def upload(array: NDArray[Any] | None, columns: Any = slice(None)) -> Any:
        return None if array is None else torch.tensor(array[..., columns], device=device)

    def chunk(values: PackedValues) -> _Chunk:
        scales = values.scales if has_row_scales else values.group_scales()
        row_scales = upload(values.super_scales, 0) if has_row_scales else None
        return _Chunk(
            upload(values.codes),
            upload(scales, groups),
            upload(values.zero_points, groups),
            row_scales,
        )

    shape = *(leading or [sum(run.rows for run in runs)]), inputs
    chunks = (chunk(run.read(*bounds)) for run in runs for bounds in _row_ranges(run.rows, inputs))
    return Run(_packed(shape, layout, chunks), upload(_input_order(runs[0])))


def _requantized(matrix: PackedMatrix, weight: Weight, device: sdk.TorchDevice) -> PackedMatrix:
    bits = quantization_bits(
        device.config.quantization, weight.role, CODE_BITS[matrix.layout.codes]
    )
    return _quantized(matrix.shape, partial(dequantized_rows, matrix), bits) if bits else matrix


def dequantized_rows(
    matrix: PackedMatrix, start: int, stop: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    ids = torch.arange(start, stop, dtype=torch.int32, device=matrix.words.device)
    return dequantize(matrix, ids, dtype)


def _quantized(
    shape: tuple[int, ...], read: Callable[[int, int], Tensor], bits: int
) -> PackedMatrix:
    """Asymmetric round-to-nearest (RTN), between the minimum and maximum of each group."""
    max_code = (1 << bits) - 1

    def chunk(start: int, stop: int) -> _Chunk:
        groups = _in_blocks(read(start, stop).float())
        low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, True).clamp(min=0)
        # Just above the exact step, or rounding it to bfloat16 might cut the ends of the range off.
        steps = ((high - low) * (1 + 2**-8) / max_code).clamp(min=1e-30).bfloat16().float()
        zero_points = (-low / steps).round()
        codes = (groups / steps).round_().add_(zero_points).clamp_(0, max_code)
        return _Chunk(codes.flatten(1), steps.squeeze(2), zero_points.squeeze(2).byte())

    layout = Layout(f"uint{bits}", "bfloat16", groups=1, zero_points=True)
    return _packed(
        shape, layout, (chunk(*s) for s in _row_ranges(math.prod(shape[:-1]), shape[-1]))
    )


def _packed(shape: tuple[int, ...], layout: Layout, chunks: Iterable[_Chunk]) -> PackedMatrix:
    rows, start, matrix = math.prod(shape[:-1]), 0, None
    for chunk in chunks:
        words, scales = _words(chunk.codes, CODE_BITS[layout.codes]), _scale_words(chunk, layout)
        matrix = matrix or PackedMatrix(
            shape,
            layout,
            words.new_empty(words.shape[1], rows, words.shape[2]),
            scales.new_empty(*scales.shape[1:], rows),
            None if chunk.row_scales is None else chunk.row_scales.new_empty(rows),
        )
        target = slice(start, start := start + len(words))
        matrix.words[:, target] = words.transpose(0, 1)
        matrix.scales[:, :, target] = scales.permute(1, 2, 0)
        if matrix.row_scales is not None and chunk.row_scales is not None:
            matrix.row_scales[target] = chunk.row_scales
    assert matrix is not None, "a weight has rows"
    return matrix


def _words(codes: Tensor, bits: int) -> Tensor:
    """`[rows, blocks, W]`"""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=codes.device)
    fields = _in_blocks(codes.int()).unflatten(2, (len(shifts), -1))
    words: Tensor = (fields << shifts[:, None]).sum(2, dtype=torch.int32)
    return words


def _scale_words(chunk: _Chunk, layout: Layout) -> Tensor:
    """`[rows, blocks, S]`, with no rounding, as the scales' type holds them exactly."""
    scales = chunk.scales.flatten()
    if layout.scale_type == "e8m0":
        scales = (scales.view(torch.int32) >> 23).byte()
    else:
        scales = scales.to(_SCALE_TYPES[layout.scale_type])
    parts = [scales.view(torch.uint8), *([] if chunk.zero_points is None else [chunk.zero_points])]
    rows, blocks = len(chunk.scales), chunk.scales.shape[1] // layout.groups
    raw = torch.cat([part.reshape(rows, blocks, -1) for part in parts], dim=2)
    whole_words = functional.pad(raw, (0, -raw.shape[2] % 4))
    return whole_words.flatten().view(torch.int32).view(rows, blocks, -1)


def _in_blocks(rows: Tensor) -> Tensor:
    padded = functional.pad(rows, (0, -rows.shape[1] % BLOCK_INPUTS))
    return padded.reshape(len(rows), -1, BLOCK_INPUTS)


def _row_ranges(rows: int, inputs: int) -> Iterator[tuple[int, int]]:
    step = max(1, _CHUNK_VALUES // inputs)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
