"""Unpacks GGML's quantized blocks into codes and scales. The `gguf` package only dequantizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from engine._errors import ModelError
from engine.contract import PackedFormat, PackedRows, PackedValues, Weight
from engine.models.checkpoints.codes import FLOAT_VALUES, bit_fields, offset_binary
from engine.models.checkpoints.dequantizer import Dequantizer, unpacked_rows
from engine.models.checkpoints.gguf.header import StoredTensor

if TYPE_CHECKING:
    import torch

Bytes = NDArray[np.uint8]
Fields = dict[str, NDArray[Any]]
"""Fields of `PackedValues`, with a row for each block."""

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_IQ4_LEVELS = offset_binary(np.array(quants.IQ4_NL.kvalues, np.int8))


def check_type(tensor: StoredTensor, file_name: str) -> None:
    if tensor.type.name not in FLOAT_TYPES and not hasattr(quants, tensor.type.name):
        raise ModelError(
            f"{file_name} stores {tensor.name} as {tensor.type.name}, which is not implemented. "
            "Use another quantization, such as Q4_K_M."
        )


def as_weight(tensor: StoredTensor, dequantizer: Dequantizer) -> Weight:
    name, shape, rows = tensor.name, tensor.shape, tensor.rows
    if tensor.type in _PACKED:
        run = PackedRows(format=_PACKED[tensor.type][0], rows=rows, read=partial(_read, tensor))
    else:
        run = unpacked_rows(rows, shape[-1], partial(read_floats, tensor))
    if tensor.type.name not in FLOAT_TYPES:
        return dequantizer.stored(name, shape, (run,), rows * tensor.row_bytes)
    if len(shape) > 2:  # Experts are permuted and then sliced, which a view cannot do.
        return dequantizer.weight(name, shape, (run,))
    return Weight(name=name, shape=shape, read=partial(_view, tensor))


def read_floats(tensor: StoredTensor, start: int, stop: int) -> NDArray[np.float32]:
    return quants.dequantize(tensor.mapped(start, stop), tensor.type)


def _view(tensor: StoredTensor) -> torch.Tensor:
    import torch

    raw = torch.from_numpy(tensor.mapped(0, tensor.rows))
    return raw.view(getattr(torch, FLOAT_TYPES[tensor.type.name])).view(tensor.shape)


def _read(tensor: StoredTensor, start: int, stop: int) -> PackedValues:
    format, unpack = _PACKED[tensor.type]
    fields = unpack(tensor.mapped(start, stop).reshape(-1, GGML_QUANT_SIZES[tensor.type][1]))
    arrays: dict[str, Any] = {name: item.reshape(stop - start, -1) for name, item in fields.items()}
    return PackedValues(format=format, **arrays)


def _float16(blocks: Bytes, at: int) -> NDArray[np.float32]:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _unpack_bits(raw: Bytes, width: int, bits: int) -> Bytes:
    """GGML's layout: each `width` bytes give their lowest `bits` bits first, then the next."""
    # Eight bytes at a time: the mask removes what the shift brings in from a neighbour.
    words = np.ascontiguousarray(raw).view(np.uint64).reshape(-1, width // 8)
    mask = np.uint64(0x0101010101010101 * ((1 << bits) - 1))
    planes = [(words >> np.uint64(shift)) & mask for shift in range(0, 8, bits)]
    return np.stack(planes, axis=1).view(np.uint8).reshape(len(raw), -1)


def _five_bits(raw: Bytes) -> Bytes:
    return (
        _unpack_bits(raw[:, 4:], 16, 4) | np.unpackbits(raw[:, :4], axis=1, bitorder="little") * 16
    )


def _q4_0(blocks: Bytes) -> Fields:
    return {"scales": _float16(blocks, 0), "codes": _unpack_bits(blocks[:, 2:], 16, 4)}


def _q4_1(blocks: Bytes) -> Fields:
    return _q4_0(blocks[:, 2:]) | {"scales": _float16(blocks, 0), "offsets": _float16(blocks, 2)}


def _q5_0(blocks: Bytes) -> Fields:
    return {"scales": _float16(blocks, 0), "codes": _five_bits(blocks[:, 2:])}


def _q5_1(blocks: Bytes) -> Fields:
    return _q5_0(blocks[:, 2:]) | {"scales": _float16(blocks, 0), "offsets": _float16(blocks, 2)}


def _q8_0(blocks: Bytes) -> Fields:
    return {"scales": _float16(blocks, 0), "codes": offset_binary(blocks[:, 2:])}


def _q4_k(blocks: Bytes) -> Fields:
    scales, minima = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return {
        "super_scales": _float16(blocks, 0),
        "super_offsets": -_float16(blocks, 2),
        "scales": scales.astype(np.float32),
        "offsets": minima.astype(np.float32),
        "codes": _unpack_bits(blocks[:, -128:], 32, 4),
    }


def _q5_k(blocks: Bytes) -> Fields:
    fields = _q4_k(blocks)
    fields["codes"] |= _unpack_bits(blocks[:, 16:48], 32, 1) * 16
    return fields


def _q6_k(blocks: Bytes) -> Fields:
    return {
        "codes": _unpack_bits(blocks[:, :128], 64, 4)
        | _unpack_bits(blocks[:, 128:192], 32, 2) * 16,
        "scales": blocks[:, 192:208].view(np.int8).astype(np.float32),
        "super_scales": _float16(blocks, 208),
    }


def _q3_k(blocks: Bytes) -> Fields:
    """Widened to Q6_K's format, since no platform has narrower codes in groups of 16."""
    codes = _unpack_bits(blocks[:, 32:96], 32, 2) | _unpack_bits(blocks[:, :32], 32, 1) * 4
    high = np.concatenate([blocks[:, 104:108] >> shift & 3 for shift in (0, 2, 4, 6)], axis=1)
    return {
        "codes": codes + (32 - 4),
        "scales": (_unpack_bits(blocks[:, 96:104], 8, 4) | high * 16).astype(np.float32) - 32,
        "super_scales": _float16(blocks, 108),
    }


def _iq4_nl(blocks: Bytes) -> Fields:
    """Widened to Q8_0's format: each of the 16 lookup values is a signed byte."""
    return {
        "scales": _float16(blocks, 0),
        "codes": _IQ4_LEVELS.take(_unpack_bits(blocks[:, 2:], 16, 4)),
    }


def _iq4_xs(blocks: Bytes) -> Fields:
    high = blocks[:, 2:4].view(np.uint16) >> np.arange(0, 16, 2) & 3
    scales = (bit_fields(blocks[:, 4:8], 4) | high * 16).astype(np.float32) - 32
    codes = _IQ4_LEVELS.take(_unpack_bits(blocks[:, 8:], 16, 4))
    return {"scales": scales * _float16(blocks, 0), "codes": codes}


def _mxfp4(blocks: Bytes) -> Fields:
    return {
        "scales": FLOAT_VALUES["e8m0"][blocks[:, :1]],
        "codes": _unpack_bits(blocks[:, 1:], 16, 4),
    }


_plain = partial(PackedFormat, group_size=32, scale_type="float16")
_k_quant = partial(PackedFormat, group_size=32, scale_type="int8", super_group_size=256)
_PACKED: dict[GGMLQuantizationType, tuple[PackedFormat, Callable[[Bytes], Fields]]] = {
    GGMLQuantizationType.Q4_0: (_plain(codes="uint4"), _q4_0),
    GGMLQuantizationType.Q4_1: (_plain(codes="uint4", shift="offsets"), _q4_1),
    GGMLQuantizationType.Q5_0: (_plain(codes="uint5"), _q5_0),
    GGMLQuantizationType.Q5_1: (_plain(codes="uint5", shift="offsets"), _q5_1),
    GGMLQuantizationType.Q8_0: (_plain(codes="uint8"), _q8_0),
    GGMLQuantizationType.Q4_K: (_k_quant(codes="uint4", shift="offsets"), _q4_k),
    GGMLQuantizationType.Q5_K: (_k_quant(codes="uint5", shift="offsets"), _q5_k),
    GGMLQuantizationType.Q6_K: (_k_quant(codes="uint6", group_size=16), _q6_k),
    GGMLQuantizationType.Q3_K: (_k_quant(codes="uint6", group_size=16), _q3_k),
    GGMLQuantizationType.IQ4_NL: (_plain(codes="uint8"), _iq4_nl),
    GGMLQuantizationType.IQ4_XS: (_plain(codes="uint8", scale_type="float32"), _iq4_xs),
    GGMLQuantizationType.MXFP4: (_plain(codes="e2m1", scale_type="e8m0"), _mxfp4),
}
