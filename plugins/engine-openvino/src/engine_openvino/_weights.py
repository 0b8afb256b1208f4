"""Matrices in the forms that OpenVINO's kernels unpack as they read them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from engine.contract import DType, EngineError, PackedRows, Weight, WorkerConfig
from engine_openvino import _memory, _packed
from engine_openvino._matrix import Matrix, Run
from engine_openvino._openvino import Node, opset, ov

_TYPES = {
    torch.float32: ov.Type.f32,
    torch.float16: ov.Type.f16,
    torch.bfloat16: ov.Type.bf16,
    torch.int8: ov.Type.i8,
}
# Quantizing works on float32 copies, of few enough rows to stay in the CPU cache.
_ROWS = 128


def matrix(weight: Weight, config: WorkerConfig) -> Matrix:
    bits = _memory.quantization_bits(weight.role, config)
    if runs := kept_runs(weight, bits):
        if weight.role == "embedding":
            runs = [_packed.as_integers(run) for run in runs]
        return _packed.matrix(runs, weight.shape[1])
    return [Run(float_matrix(weight, config.dtype) if bits is None else quantized(weight, bits))]


def kept_runs(weight: Weight, bits: int | None) -> Sequence[PackedRows]:
    """Its packed form, unless it has none or is to be requantized to fewer bits."""
    runs = weight.packed or ()
    return () if runs and bits is not None and bits < _packed.bits(runs) else runs


def quantized(weight: Weight, bits: int) -> Node:
    """At 4 bits, a matrix whose columns form no groups gets 8."""
    group = _memory.int4_group_size(weight.shape[-1])
    return _int4_matrix(weight, group) if bits == 4 and group else _int8_matrix(weight)


def float_matrix(weight: Weight, dtype: DType) -> Node:
    values = weight.read()
    if dtype == "bfloat16":
        values = values.bfloat16()
    elif values.dtype not in (torch.float16, torch.bfloat16):
        if dtype == "float32":
            return constant(values.float())
        values = values.half()
        if values.isinf().any():
            raise EngineError(f"{weight.name} overflows float16. Use --dtype float32.")
    unpacked = opset.convert(constant(values), ov.Type.f32)
    # This attribute leaves the conversion to the kernels, so that no float32 copy is made.
    unpacked.get_rt_info()["decompression_0"] = ""
    return unpacked


def int16_matrices(weight: Weight) -> tuple[Node, Node]:
    """Two terms of a sum: the high and low bytes of 16-bit integers, with a scale for each row."""
    high, low, scale = _by_rows(_two_bytes, weight)
    return _scaled(high, 256 * scale), _scaled(low, scale)


def _int8_matrix(weight: Weight) -> Node:
    """A scale for each row. With no zero point to subtract, the kernel for few rows is faster."""
    return _scaled(*_by_rows(_symmetric, weight))


def _scaled(levels: torch.Tensor, scale: torch.Tensor) -> Node:
    return opset.multiply(opset.convert(constant(levels), ov.Type.f32), constant(scale))


def _int4_matrix(weight: Weight, group: int) -> Node:
    """A scale and a zero point for each group of columns."""
    levels, zero, scale = _by_rows(lambda rows: _asymmetric(rows.unflatten(1, (-1, group))), weight)
    centred = opset.subtract(*(opset.convert(_nibbles(x), ov.Type.f32) for x in (levels, zero)))
    matrix = opset.multiply(centred, constant(scale))
    return opset.reshape(matrix, list(weight.shape), special_zero=False)


def constant(values: torch.Tensor) -> Node:
    # Copied as bytes, since numpy has no bfloat16.
    tensor = ov.Tensor(_TYPES[values.dtype], list(values.shape))
    tensor.data.view(np.uint8)[...] = values.contiguous().view(torch.uint8).numpy()
    return ov.op.Constant(tensor, shared_memory=True)


def _by_rows(
    quantize: Callable[[torch.Tensor], tuple[torch.Tensor, ...]], weight: Weight
) -> list[torch.Tensor]:
    chunks = (quantize(rows.float()) for rows in weight.read().flatten(0, -2).split(_ROWS))
    return [torch.cat(parts).unflatten(0, weight.shape[:-1]) for parts in zip(*chunks, strict=True)]


def _two_bytes(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    # Under a power of two, all but the smallest values of 16-bit floats stay exact.
    scale = (values.abs().amax(-1, True) / (127 * 256)).clamp(min=1e-20).log2().ceil().exp2()
    levels = (values / scale).round_()
    high = ((levels + 128) / 256).floor_()
    return high.to(torch.int8), (levels - 256 * high).to(torch.int8), scale


def _symmetric(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    scale = (values.abs().amax(-1, True) / 127).clamp(min=1e-20)
    return (values / scale).round_().to(torch.int8), scale


def _asymmetric(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    low, high = values.amin(-1, True).clamp(max=0), values.amax(-1, True).clamp(min=0)
    scale = ((high - low) / 15).clamp(min=1e-20)
    zero = (-low / scale).round()
    return ((values / scale).round_() + zero).clamp_(0, 15).byte(), zero.byte(), scale


def _nibbles(levels: torch.Tensor) -> Any:
    flat = np.append(levels.numpy(), np.zeros(levels.numel() % 2, np.uint8))
    tensor = ov.Tensor(ov.Type.u4, list(levels.shape))
    tensor.data[...] = flat[::2] | flat[1::2] << 4
    return ov.op.Constant(tensor, shared_memory=True)
