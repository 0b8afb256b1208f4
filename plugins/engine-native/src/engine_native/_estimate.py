"""The memory estimate, and the sizes that it shares with the packer. It loads no kernels."""

import math
from collections import Counter
from dataclasses import replace

from engine.contract import MemoryEstimate, WeightSize, WorkerConfig

SENSITIVE_ROLES = ("embedding", "head", "router")
INT4_GROUP = 32
# Python, numpy and a tokenizer. A first start also imports torch and transformers.
_RUNTIME_BYTES = 110 << 20


def refine_estimate(config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
    weights = Counter(item for item in plain.weights if not _is_lora(item, config)).items()
    bits = sum(math.prod(item.shape) * _bits(item, config) * count for item, count in weights)
    # Adapters belong to one process, and are not in the file that replicas share.
    adapters = sum(math.prod(item.shape) for item in plain.weights if _is_lora(item, config))
    outputs = config.max_logit_rows * (config.model.output_size or 0)  # `read_outputs` copies them.
    own_bytes = adapters * lora_item_bytes(config) + 4 * outputs + _RUNTIME_BYTES
    return replace(
        plain,
        weight_bytes=int(bits / 8),
        working_bytes=plain.working_bytes + own_bytes,
        shared_weights=True,
    )


def max_span(config: WorkerConfig) -> int:
    """The longest bidirectional span, whose tokens must share a micro-batch."""
    if not any(layer.bidirectional for layer in config.model.layers):
        return 0
    return min(config.max_model_len, config.max_num_batched_tokens)


def lora_item_bytes(config: WorkerConfig) -> int:
    return 4 if config.dtype == "float32" else 2


def _is_lora(weight: WeightSize, config: WorkerConfig) -> bool:
    """Core lists all slots as one weight of `[max_loras, max_rank, width]`."""
    lora = config.model.lora
    slots = lora and (lora.max_loras, lora.max_rank)
    return not weight.is_matrix and weight.shape[:-1] == slots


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
