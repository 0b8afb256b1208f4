"""The size of a KV cache that lives in the host's own memory."""

import re
from collections.abc import Sequence

import psutil

from engine.contract import Host, WorkerConfig
from engine.sdk._host_info import container_memory_limit

_DEFAULT_BYTES = 4 << 30
# Scratch, a sequence's own, the snapshot that it starts from and the one that it leaves.
_MIN_STATE_SLOTS = 4
_THIS_HOST = Host()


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
    wanted = default_cache_bytes(config, [block_bytes, *group_block_bytes], slot_bytes)
    free = _available_bytes(mapped_bytes) * config.memory_utilization / config.world_size
    return int(min(free, wanted))


def default_cache_bytes(config: WorkerConfig, block_bytes: Sequence[int], slot_bytes: int) -> int:
    return max(_DEFAULT_BYTES, min_cache_bytes(config, block_bytes, slot_bytes))


def min_cache_bytes(config: WorkerConfig, block_bytes: Sequence[int], slot_bytes: int) -> int:
    """One request of full length in each cache group, and recurrent state for some sequences."""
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
    slots = min(2 * config.max_num_seqs * slot_bytes, _DEFAULT_BYTES // 2) if slot_bytes else 0
    return total + slots + _MIN_STATE_SLOTS * slot_bytes


def request_blocks(config: WorkerConfig, tokens: int) -> int:
    """The blocks for that many tokens, counting a partly filled one and the scratch block."""
    return tokens // config.capabilities.block_size + 2


def _available_bytes(mapped_bytes: int, host: Host = _THIS_HOST) -> int:
    available: int = max(0, psutil.virtual_memory().available - mapped_bytes)
    if (limit := container_memory_limit(host)) is None:
        return available
    used = max(psutil.Process().memory_info().rss, _container_bytes(host) + mapped_bytes)
    return max(0, min(available, limit - used))


def _container_bytes(host: Host) -> int:
    """The anonymous memory of all the container's processes, other ranks and replicas included."""
    statistics = host.read("/sys/fs/cgroup/memory.stat") or ""
    return sum(map(int, re.findall(r"(?m)^anon (\d+)$", statistics)))
