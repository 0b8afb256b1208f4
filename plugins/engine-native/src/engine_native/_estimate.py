"""What the packed weights and a step will take, without loading the kernels."""

import math
from collections import Counter
from dataclasses import replace

from engine.contract import MemoryEstimate, WeightSize, WorkerConfig

SENSITIVE_ROLES = ("embedding", "head", "router")
INT4_GROUP = 32
# Python, numpy and a tokenizer. A first start also imports torch and transformers.
_RUNTIME_BYTES = 110 << 20


def refined(config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
    weights = Counter(plain.weights).items()
    bits = sum(math.prod(item.shape) * _bits(item, config) * count for item, count in weights)
    return replace(
        plain,
        weight_bytes=int(bits / 8),
        working_bytes=plain.working_bytes + _RUNTIME_BYTES,
        shared_weights=True,
    )


def max_span(config: WorkerConfig) -> int:
    """The most tokens that see each other, and so go through a layer together."""
    if not any(layer.bidirectional for layer in config.model.layers):
        return 0
    return min(config.max_model_len, config.max_num_batched_tokens)


def _bits(weight: WeightSize, config: WorkerConfig) -> float:
    """As `_packing.Packer` writes it."""
    if not weight.is_matrix:
        return 32
    if config.quantization == "int4" and weight.role not in SENSITIVE_ROLES:
        stored = weight.packed_bits or math.inf
        return stored if stored <= 5 else 4 + 16 / INT4_GROUP  # Only 4-bit codes stay as stored.
    if weight.packed_bits:
        return weight.packed_bits
    if config.quantization:
        return 8 + 32 / weight.shape[-1]
    return 32 if config.dtype == config.model.stored_dtype == "float32" else 16
