"""The size of a KV cache that lives in the host's own memory."""

import re
from collections.abc import Sequence
from pathlib import Path

import psutil

from engine.contract import Host, WorkerConfig

_USUAL_BYTES = 4 << 30
# Scratch, a sequence's own, the snapshot that it starts from and the one that it leaves.
_LEAST_SLOTS = 4
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_cache_bytes(
    config: WorkerConfig,
    block_bytes: int,
    *,
    mapped_bytes: int = 0,
    group_block_bytes: Sequence[int] = (),
    slot_bytes: int = 0,
) -> int:
    """4 GiB, or what one request of full length needs if that is more, as far as memory is free.

    The host's memory is shared with other programs, so the cache does not take all that it could.
    `mapped_bytes` are weights that each step reads from a mapped file, which the system counts as
    free. The other sizes are those of `CacheBudget`; groups and slots are since 1.1.
    """
    usual = usual_cache_bytes(config, [block_bytes, *group_block_bytes], slot_bytes)
    spare = _available_bytes(mapped_bytes) * config.memory_utilization / config.world_size
    return int(min(spare, usual))


def usual_cache_bytes(config: WorkerConfig, block_bytes: Sequence[int], slot_bytes: int) -> int:
    return max(_USUAL_BYTES, least_cache_bytes(config, block_bytes, slot_bytes))


def least_cache_bytes(config: WorkerConfig, block_bytes: Sequence[int], slot_bytes: int) -> int:
    """One request of full length in each cache group, and slots for some sequences beside it."""
    grouped = len(block_bytes) > 1
    windows = {layer.cache_group: layer.window for layer in config.model.layers} if grouped else {}
    total = 0
    for group, size in enumerate(block_bytes):
        tokens = config.max_model_len
        if window := windows.get(group):
            # Blocks are freed only after their step, and the next may be scheduled by then.
            tokens = min(tokens, window + 2 * config.max_num_batched_tokens)
            tokens += config.capabilities.block_size  # A window starts within a block.
        total += request_blocks(config, tokens) * size
    # For each sequence its own slot and a snapshot.
    slots = min(2 * config.max_num_seqs * slot_bytes, _USUAL_BYTES // 2) if slot_bytes else 0
    return total + slots + _LEAST_SLOTS * slot_bytes


def request_blocks(config: WorkerConfig, tokens: int) -> int:
    """With the scratch block, and one that is partly filled."""
    return tokens // config.capabilities.block_size + 2


def _available_bytes(mapped_bytes: int) -> int:
    available: int = max(0, psutil.virtual_memory().available - mapped_bytes)
    # psutil reports the whole machine, also from inside a container.
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        used = max(psutil.Process().memory_info().rss, _container_bytes() + mapped_bytes)
        return max(0, min(available, int(limit) - used))
    return available


def _container_bytes() -> int:
    """What all its processes hold beside files, other ranks and replicas among them."""
    statistics = Host().read(str(_CONTAINER_LIMIT.with_name("memory.stat"))) or ""
    return sum(map(int, re.findall(r"(?m)^anon (\d+)$", statistics)))
