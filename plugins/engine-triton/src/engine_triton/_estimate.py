"""What a GPU will need beside weights and cache. `Gpu.cache_bytes` later measures the same."""

from dataclasses import replace

from engine.contract import MemoryEstimate, WorkerConfig

# An allowance for the driver's copy of one graph, and for its inputs.
_GRAPH_BYTES = 16 << 20
# Allowances for kernels and BLAS, and as much again for collectives.
_LIBRARY_BYTES = 512 << 20
_SAMPLER_COPIES = 6


def graph_bytes(config: WorkerConfig, step_bytes: int) -> int:
    """The graphs share one pool of their own. It holds a decode step, without the sampler."""
    buckets = config.capabilities.buckets
    return step_bytes // 2 + len(buckets) * _GRAPH_BYTES if buckets else 0


def refined(config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
    if config.simulate:
        return plain
    logit_bytes = config.max_logit_rows * config.model.vocab_size * 4
    step = plain.working_bytes + _SAMPLER_COPIES * logit_bytes
    libraries = _LIBRARY_BYTES * min(config.world_size, 2)
    return replace(plain, working_bytes=step + graph_bytes(config, step) + libraries)
