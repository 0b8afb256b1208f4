"""Core's generic estimate of one rank's memory, which a platform may refine."""

import math
from collections import Counter

from engine.contract import (
    ConvSpec,
    LayerSpec,
    MemoryEstimate,
    RecurrenceSpec,
    WeightSize,
    WorkerConfig,
)

_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}
_BITS |= {"fp8_e4m3": 8, "fp8_e5m2": 8}
# The residual, its norm, and attention's queries, keys, values and result.
_HIDDEN_COPIES = 6
# How many experts a token goes to is not part of a model's spec. Few models choose more.
_EXPERTS_PER_TOKEN = 8


def plain_estimate(
    config: WorkerConfig,
    weights: tuple[WeightSize, ...],
    accelerator: bool,
    host_bytes: int | None,
    replicas: int = 1,
) -> MemoryEstimate:
    on_host = config.simulate or not accelerator
    devices = config.probe.devices[: config.world_size * replicas]
    sizes = [device.memory_bytes or 0 for device in devices]
    return MemoryEstimate(
        device_bytes=host_bytes if on_host else min(sizes) or None,
        on_host=on_host,
        weights=weights,
        weight_bytes=sum(_weight_bytes(item, config) * n for item, n in Counter(weights).items()),
        working_bytes=_step_bytes(weights, config),
        block_bytes=tuple(_block_bytes(layer, config) for layer in config.model.layers),
        slot_bytes=sum(_slot_bytes(state, config) for state in config.model.states),
    )


def min_weight_bytes(memory: MemoryEstimate) -> int:
    """A configuration may not tell every layer that is stored quantized, so all count as such."""
    packed = [weight.packed_bits for weight in memory.weights if weight.packed_bits]
    if not packed:
        return memory.weight_bytes
    values = sum(math.prod(weight.shape) for weight in memory.weights)
    return min(memory.weight_bytes, values * int(min(packed)) // 8)


def _weight_bytes(weight: WeightSize, config: WorkerConfig) -> int:
    quantization = config.quantization if weight.is_matrix else None
    bits = min(weight.packed_bits or math.inf, _BITS[quantization or config.dtype])
    return int(math.prod(weight.shape) * bits / 8)


def _step_bytes(weights: tuple[WeightSize, ...], config: WorkerConfig) -> int:
    """The widest layer's result and its activation, beside the hidden states and the logits."""
    model = config.model
    widths = [
        weight.shape[-2]
        * (min(weight.shape[0], _EXPERTS_PER_TOKEN) if len(weight.shape) > 2 else 1)
        for weight in weights
        if weight.is_matrix and weight.role not in ("embedding", "head")
    ]
    row = 2 * max(widths, default=8 * model.hidden_size) + _HIDDEN_COPIES * model.hidden_size
    activations = config.max_num_batched_tokens * row * _BITS[config.dtype] // 8
    # Input embeddings as they are uploaded, and the model's copy.
    activations += config.max_num_batched_tokens * (model.input_size or 0) * 8
    return activations + config.max_logit_rows * (model.output_size or model.vocab_size) * 4


def _block_bytes(layer: LayerSpec, config: WorkerConfig) -> int:
    keys = config.capabilities.block_size * layer.kv_heads * layer.head_size
    values = 0 if layer.latent_size else keys
    return (keys + values) * _BITS[config.kv_cache_dtype or config.dtype] // 8


def _slot_bytes(state: ConvSpec | RecurrenceSpec, config: WorkerConfig) -> int:
    if isinstance(state, ConvSpec):
        return (state.kernel_size - 1) * state.channels * _BITS[config.dtype] // 8
    return 4 * state.heads * state.key_size * state.value_size
