"""The host's own memory, which holds the model on a platform that is no accelerator."""

import re
from dataclasses import dataclass
from pathlib import Path

from engine.contract import Host
from engine.sdk._host_info import container_memory_limit


@dataclass(frozen=True)
class HostMemory:
    total: int
    available: int
    swap: int


def host_memory(host: Host) -> HostMemory | None:
    """Within a container's limit. None for another root that has no /proc/meminfo."""
    found = re.findall(r"(?m)^(\w+):\s*(\d+) kB", host.read("/proc/meminfo") or "")
    sizes = {name: int(kibibytes) << 10 for name, kibibytes in found}
    if total := sizes.get("MemTotal"):
        available, swap = sizes.get("MemAvailable", total), sizes.get("SwapTotal", 0)
    elif host.root == Path("/"):
        import psutil

        # No /proc, as on macOS, which grows its swap file while the disk has space.
        memory = psutil.virtual_memory()
        total, available, swap = memory.total, memory.available, psutil.disk_usage("/").free
    else:
        return None
    if (limit := container_memory_limit(host)) is not None:
        total, available = min(total, limit), min(available, limit)
    return HostMemory(total, available, swap)
