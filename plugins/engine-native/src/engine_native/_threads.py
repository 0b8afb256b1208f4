"""How many threads to compute on."""

from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from engine.contract import Host


def thread_count(host: Host, cpus: Collection[int]) -> int:
    """One for each physical core among `cpus`, within the control group's quota.

    More would only wait for each other. OMP_NUM_THREADS, which clusters set, is a limit too.
    """
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({host.read(siblings.format(cpu)) or cpu for cpu in cpus}), *_quotas(host)]
    if (requested := host.environ.get("OMP_NUM_THREADS", "").strip()).isdecimal() and int(
        requested
    ):
        limits.append(int(requested))
    return max(1, min(limits))


def _quotas(host: Host) -> Iterator[int]:
    """Whole CPUs, for this process's control group and each above it, of version 1 or 2."""
    for line in (host.read("/proc/self/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = "/sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = "/sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            match " ".join(host.read(f"{root}{group}/{name}") or "" for name in files).split():
                case [quota, period] if quota.isdecimal():
                    yield int(quota) // int(period)
