"""The bytes that weights and cache take, estimated without loading OpenVINO or torch."""

import math
from collections import Counter
from dataclasses import replace

from engine.contract import Config, LayerSpec, MemoryEstimate, WeightSize, WorkerConfig
from engine_openvino._capabilities import on_gpu
from engine_openvino._probe import Cpu, cpu_of

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
# Columns that share a scale at 4 bits: the first of these that divides the width.
_GROUP_SIZES = (64, 32, 16)
# A process with torch and OpenVINO loaded, and a compiled graph.
_RUNTIME_BYTES = 640 << 20


def quantization_bits(role: str | None, config: Config) -> int | None:
    # A router is small, and an error in it changes which experts run.
    if config.quantization is None or role == "router":
        return None
    # The embedding and the head suffer most from 4 bits.
    return 8 if config.quantization == "int8" or role in ("embedding", "head") else 4


def int4_group_size(width: int) -> int | None:
    return next((size for size in _GROUP_SIZES if width % size == 0), None)


def key_and_value_bytes(layer: LayerSpec, config: WorkerConfig) -> tuple[int, int]:
    """The bytes of one block's keys, and of its values."""
    dtype = config.kv_cache_dtype or config.dtype
    tokens, channels = config.capabilities.block_size, layer.head_size
    # At 8 bits a float32 scale and zero point go with each channel of keys and token of values.
    extra = 8 if dtype == "int8" else 0
    unit = layer.kv_heads * _BYTES[dtype]
    return unit * (tokens + extra) * channels, unit * tokens * (channels + extra)


def keys_are_values(layer: LayerSpec, config: Config) -> bool:
    """A latent layer's keys serve as its values, except at 8 bits, where the layouts differ."""
    return layer.latent_size is not None and config.kv_cache_dtype != "int8"


def block_bytes(layer: LayerSpec, config: WorkerConfig) -> int:
    keys, values = key_and_value_bytes(layer, config)
    return keys if keys_are_values(layer, config) else keys + values


def refine_estimate(config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
    weight_bytes = second_copies = 0
    for weight, count in Counter(plain.weights).items():
        bits = _bits(weight, config)
        size = int(count * math.prod(weight.shape) * bits / 8)
        weight_bytes += size
        if bits == 16 and weight.role != "experts" and cpu_of(config.probe) is Cpu.X86:
            second_copies += size
    estimate = replace(
        plain,
        weight_bytes=weight_bytes,
        block_bytes=tuple(block_bytes(layer, config) for layer in config.model.layers),
    )
    if on_gpu(config):
        # Only OpenVINO can tell which GPU that is, and how much memory it has.
        return replace(estimate, on_host=False, device_bytes=None)
    # AVX2's kernels pack most 16-bit matrices twice. That is too uncertain to refuse a model for.
    return replace(estimate, working_bytes=plain.working_bytes + _RUNTIME_BYTES + second_copies)


def _bits(weight: WeightSize, config: WorkerConfig) -> float:
    """Bits for each value, as `_weights` and `_experts` store it."""
    if not weight.is_matrix or cpu_of(config.probe) is Cpu.SVE:
        return 32
    target_bits = quantization_bits(weight.role, config)
    if stored := weight.packed_bits:
        # Core does not give the format. Its scales widen here, and codes of 5 or 6 bits take 8.
        held = stored if stored <= 5 else max(stored, 8)
        if target_bits != 4 or held <= 5:
            return held
    if target_bits == 4 and (group := int4_group_size(weight.shape[-1])):
        return 4 + (32 + 4) / group
    if target_bits:
        return 8 + 32 / weight.shape[-1]
    is_wide = config.model.stored_dtype == "float32" or weight.role == "experts"
    return 32 if config.dtype == "float32" and is_wide else 16
