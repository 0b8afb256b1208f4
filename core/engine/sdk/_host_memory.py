"""The size of a KV cache that lives in the host's own memory."""

from pathlib import Path

import psutil

from engine.contract import WorkerConfig

_USUAL_BYTES = 4 << 30
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_cache_bytes(config: WorkerConfig, block_bytes: int, *, mapped_bytes: int = 0) -> int:
    """4 GiB, or what one request of full length needs if that is more, as far as memory is free.

    The host's memory is shared with other programs, so the cache does not take all that it could.
    `mapped_bytes` are weights that each step reads from a mapped file, which the system counts as
    free.
    """
    one_request = (config.max_model_len // config.capabilities.block_size + 2) * block_bytes
    spare = _available_bytes(mapped_bytes) * config.memory_utilization / config.world_size
    return int(min(spare, max(_USUAL_BYTES, one_request)))


def _available_bytes(mapped_bytes: int) -> int:
    available: int = max(0, psutil.virtual_memory().available - mapped_bytes)
    # psutil reports the whole machine, also from inside a container.
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return max(0, min(available, int(limit) - psutil.Process().memory_info().rss))
    return available
