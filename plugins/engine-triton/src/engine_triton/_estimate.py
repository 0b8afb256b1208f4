"""The GPU memory estimate. At a start, `Gpu.cache_bytes` measures the real use."""

from dataclasses import replace

from engine import sdk
from engine.contract import LayerSpec, MemoryEstimate, WorkerConfig
from engine_triton._formats import scratch_bytes, weight_bytes

# An allowance for the driver's copy of one graph, and for its inputs.
_GRAPH_BYTES = 16 << 20
# Allowances for kernels and BLAS, and as much again for collectives.
_LIBRARY_BYTES = 512 << 20
MAX_SPLIT_BYTES = 128 << 20
"""Attention splits contexts no further once the programs' partial results take this much."""


def block_bytes(config: WorkerConfig, layer: LayerSpec) -> int:
    vector = layer.head_size * (4 if config.dtype == "float32" else 2)
    if config.kv_cache_dtype is not None:
        vector = layer.head_size + 4  # FP8, and a float32 scale.
    vectors = layer.kv_heads * config.capabilities.block_size
    return (1 if layer.latent_size else 2) * vectors * vector


def graph_bytes(config: WorkerConfig, step_bytes: int) -> int:
    """The graphs share one pool of their own. It holds their largest step, but no sampler."""
    if not (buckets := config.capabilities.buckets):
        return 0
    tokens = max(bucket.tokens for bucket in buckets)
    share = max(0.5, tokens / config.max_num_batched_tokens)
    embeddings = 4 * tokens * (config.model.input_size or 0)  # They share this input too.
    return int(share * step_bytes) + MAX_SPLIT_BYTES + len(buckets) * _GRAPH_BYTES + embeddings


def refine_estimate(config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
    plain = replace(
        plain,
        weight_bytes=weight_bytes(config, plain.weights),
        working_bytes=plain.working_bytes + scratch_bytes(config, plain.weights),
        block_bytes=tuple(block_bytes(config, layer) for layer in config.model.layers),
    )
    if config.simulate:
        return plain
    step = plain.working_bytes + sdk.sampler_bytes(config)
    libraries = _LIBRARY_BYTES * min(config.world_size, 2)
    return replace(plain, working_bytes=step + graph_bytes(config, step) + libraries)
