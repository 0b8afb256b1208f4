"""Which weights are held quantized, and the memory that they take. It loads no torch."""

import math
from collections.abc import Sequence

from engine.contract import PackedSupport, WeightSize, WorkerConfig

# A group must hold whole planes: see _kernels/packed.py.
PACKED = (
    PackedSupport(codes=("uint4", "e2m1"), group_multiple=16, permuted=True),
    PackedSupport(codes=("uint8", "e4m3"), group_multiple=32, permuted=True),
)
QUANTIZATIONS = ("int8", "int4")
CODE_BITS = {"uint4": 4, "uint8": 8, "e2m1": 4, "e4m3": 8}
BLOCK_INPUTS = 128
"""Rows are padded to a multiple of this. It is also the group size of `--quantization`."""
SCRATCH_VALUES = 1 << 27
"""A step of many tokens dequantizes up to this many weights at a time."""

# A block's scales and zero points take a word at least.
_MIN_SCALE_BITS = 32


def quantization_bits(quantization: str | None, role: str | None, stored_bits: float | None) -> int:
    """The bits that `--quantization` gives a matrix, or 0 if it stays as it is."""
    if quantization is None or role == "router":
        return 0
    bits = 8 if quantization == "int8" or role in ("embedding", "head") else 4
    return 0 if stored_bits and (bits == 8 or stored_bits < 8) else bits


def weight_bytes(config: WorkerConfig, weights: Sequence[WeightSize]) -> int:
    total = 0.0
    for weight in weights:
        if bits := _packed_bits(config, weight):
            inputs = -(-weight.shape[-1] // BLOCK_INPUTS) * BLOCK_INPUTS
            total += math.prod(weight.shape[:-1]) * inputs * bits / 8
        else:
            total += math.prod(weight.shape) * _dtype_bytes(config)
    return int(total)


def scratch_bytes(config: WorkerConfig, weights: Sequence[WeightSize]) -> int:
    """For the dequantized copy of a matrix. Experts need none."""
    sizes = (math.prod(w.shape) for w in weights if len(w.shape) == 2 and _packed_bits(config, w))
    return min(max(sizes, default=0), SCRATCH_VALUES) * _dtype_bytes(config)


def _packed_bits(config: WorkerConfig, weight: WeightSize) -> float | None:
    # Latent attention's matrices for each head are the only stacks that are not experts.
    if not weight.is_matrix or (len(weight.shape) > 2 and weight.role != "experts"):
        return None
    bits = quantization_bits(config.quantization, weight.role, weight.packed_bits)
    if not (stored := bits or weight.packed_bits):
        return None
    return max(stored, (4 if stored < 8 else 8) + _MIN_SCALE_BITS / BLOCK_INPUTS)


def _dtype_bytes(config: WorkerConfig) -> int:
    return 4 if config.dtype == "float32" else 2
