"""Matrices in the forms that OpenVINO's kernels unpack as they read them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from engine.contract import DType, EngineError, Weight
from engine_openvino._openvino import Node, opset, ov

_TYPES = {
    torch.float32: ov.Type.f32,
    torch.float16: ov.Type.f16,
    torch.bfloat16: ov.Type.bf16,
    torch.int8: ov.Type.i8,
}
# Columns that share a scale at 4 bits: the first of these that divides the width.
_GROUP_SIZES = (64, 32, 16)
# Rounding works on float32 copies, so it takes few enough rows at a time to stay in the cache.
_ROWS = 128


def float_matrix(weight: Weight, dtype: DType) -> Node:
    values = weight.read()
    if values.dtype not in (torch.float16, torch.bfloat16):
        if dtype == "float32":
            return constant(values.float())
        values = values.half()
        if values.isinf().any():
            raise EngineError(f"{weight.name} overflows float16. Use --dtype float32.")
    unpacked = opset.convert(constant(values), ov.Type.f32)
    # The mark leaves the conversion to the kernels. Unmarked, it is folded into a wide copy.
    unpacked.get_rt_info()["decompression_0"] = ""
    return unpacked


def int8_matrix(weight: Weight) -> Node:
    """A scale for each row. With no zero point to subtract, the kernel for few rows is faster."""
    levels, scale = _by_rows(_symmetric, weight.read())
    return opset.multiply(opset.convert(constant(levels), ov.Type.f32), constant(scale))


def int4_matrix(weight: Weight) -> Node:
    """A scale and a zero point for each group of columns; or 8 bits, if they form no groups."""
    rows, width = weight.shape
    group = next((size for size in _GROUP_SIZES if width % size == 0), None)
    if group is None:
        return int8_matrix(weight)
    levels, zero, scale = _by_rows(_asymmetric, weight.read().reshape(rows, -1, group))
    centred = opset.subtract(*(opset.convert(_nibbles(x), ov.Type.f32) for x in (levels, zero)))
    matrix = opset.multiply(centred, constant(scale))
    return opset.reshape(matrix, [rows, width], special_zero=False)


def constant(values: torch.Tensor) -> Node:
    # Copied as bytes, since numpy has no bfloat16.
    tensor = ov.Tensor(_TYPES[values.dtype], list(values.shape))
    tensor.data.view(np.uint8)[...] = values.contiguous().view(torch.uint8).numpy()
    return ov.op.Constant(tensor, shared_memory=True)


def _by_rows(
    rounding: Callable[[torch.Tensor], tuple[torch.Tensor, ...]], values: torch.Tensor
) -> list[torch.Tensor]:
    rounded = (rounding(rows.float()) for rows in values.split(_ROWS))
    return [torch.cat(parts) for parts in zip(*rounded, strict=True)]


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
