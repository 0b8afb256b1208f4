"""How a core's memory is shared among weights, graphs and the KV cache."""

from dataclasses import replace

from engine.contract import Bucket, LayerSpec, MemoryEstimate, ModelSpec, WorkerConfig

# The compiler counts the cache against a graph's memory (NCC_EVRF009). AWS's own server leaves it
# this share for that reason.
_CACHE_SHARE = 0.3
# A guess, for a graph's code and DMA rings.
_GRAPH_BYTES = 128 << 20


def attention_bytes(model: ModelSpec, bucket: Bucket, itemsize: int) -> int:
    """The float32 scores of one layer, with the keys and values that it gathers."""

    def of(layer: LayerSpec) -> int:
        keys = min(bucket.context_len, (layer.window or bucket.context_len) + bucket.query_len)
        gathered = 2 * layer.kv_heads * layer.head_size * itemsize
        return bucket.sequences * keys * (4 * layer.heads * bucket.query_len + gathered)

    return max(map(of, model.layers), default=0)


def refine_estimate(config: WorkerConfig, plain: MemoryEstimate) -> MemoryEstimate:
    return replace(
        plain,
        working_bytes=plain.working_bytes + _graph_bytes(config),
        cache_share=_CACHE_SHARE,
        caveat="What Neuron's compiled graphs take is a guess: it has never been measured.",
    )


def cache_bytes(config: WorkerConfig, weight_bytes: int, one_request: int) -> int:
    """Computed, not measured: the cache's size is part of every graph, so a size that varied
    between runs would miss the compile cache."""
    memory = config.probe.devices[config.device_index].memory_bytes or 0
    budget = memory * config.memory_utilization
    left = budget - weight_bytes
    advised = min(left - _graph_bytes(config), budget * _CACHE_SHARE)
    return int(max(0, min(left, max(advised, one_request))))


def _graph_bytes(config: WorkerConfig) -> int:
    """Graphs share their scratch memory, which holds an op's input beside its output."""
    buckets, itemsize = config.capabilities.buckets, 4 if config.dtype == "float32" else 2
    largest = max(attention_bytes(config.model, bucket, itemsize) for bucket in buckets)
    return 2 * largest + len(buckets) * _GRAPH_BYTES
