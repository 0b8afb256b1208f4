"""What each worker of the sdk does at its start: size the cache, allocate it, and warm up."""

from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm

from engine.contract import (
    AttentionBackend,
    Batch,
    Bucket,
    CacheBudget,
    CachePlan,
    ModelSpec,
    WorkerConfig,
)
from engine.sdk._batches import scratch_batch
from engine.sdk._host_memory import min_cache_bytes, request_blocks
from engine.sdk._model_step import Recurrence, group_count


def cache_budget(
    config: WorkerConfig,
    spec: ModelSpec,
    attention: AttentionBackend[Any, Any, Any],
    recurrence: Recurrence,
    cache_bytes: Callable[[int], int],
) -> CacheBudget:
    """`cache_bytes` takes the `block_bytes` that `TorchDevice.cache_bytes` describes."""
    block_bytes = [0] * group_count(spec)
    for layer in spec.layers:
        block_bytes[layer.cache_group] += attention.block_bytes(layer)
    slot_bytes = sum(recurrence.slot_bytes(state) for state in spec.states)
    min_bytes = min_cache_bytes(config, block_bytes, slot_bytes)
    return CacheBudget(
        free_bytes=cache_bytes(-(-min_bytes // request_blocks(config, config.max_model_len))),
        block_bytes=block_bytes[0],
        group_block_bytes=tuple(block_bytes[1:]),
        slot_bytes=slot_bytes,
    )


def allocate_caches(
    spec: ModelSpec,
    attention: AttentionBackend[Any, Any, Any],
    recurrence: Recurrence,
    plan: CachePlan,
) -> list[Any]:
    """Those of the attention layers, and then the slots of the recurrent ones."""
    blocks = plan.num_blocks, *plan.group_blocks
    caches = [attention.allocate(layer, blocks[layer.cache_group]) for layer in spec.layers]
    return caches + [recurrence.allocate(state, plan.num_slots) for state in spec.states]


def warm_up_batches(config: WorkerConfig) -> Iterator[tuple[Batch, Bucket | None]]:
    """One for each shape to compile, with a progress bar."""
    capabilities = config.capabilities
    # Largest first, so that the smaller graphs can reuse its memory.
    shapes: list[Bucket | None] = [*sorted(capabilities.buckets, key=lambda b: -b.tokens)]
    if not capabilities.static_shapes:
        shapes.append(None)
    quiet = len(shapes) == 1 or config.rank > 0
    for bucket in tqdm(shapes, desc="Compiling", unit="shape", disable=quiet or None):
        lengths = [bucket.tokens // bucket.sequences] * bucket.sequences if bucket else [1]
        yield scratch_batch(lengths, capabilities.block_size), bucket
