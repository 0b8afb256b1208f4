"""The host's own cores, which ranks and replicas divide on a platform that is no accelerator."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from engine.contract import Host

_TOPOLOGY = "/sys/devices/system/cpu/cpu{}/topology/{}"
_HOST = Host()


@dataclass(frozen=True)
class CoreShare:
    cpus: frozenset[int]
    cores: int
    """The physical ones among them, or fewer under a container's quota."""

    def threads(self, ranks: int) -> int:
        """For each of the ranks that share it. OMP_NUM_THREADS, which clusters set, is a limit."""
        asked = os.environ.get("OMP_NUM_THREADS", "").strip()
        return max(1, min(self.cores // ranks, int(asked) if asked.isdecimal() else self.cores))


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def core_shares(count: int, cpus: Collection[int], host: Host = _HOST) -> list[CoreShare]:
    """Splits the CPUs into runs of whole cores, so that a share spans as few sockets as it can."""
    by_core: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(cpus):
        socket = int(host.read(_TOPOLOGY.format(cpu, "physical_package_id")) or 0)
        siblings = host.read(_TOPOLOGY.format(cpu, "thread_siblings_list")) or str(cpu)
        by_core.setdefault((socket, siblings), []).append(cpu)
    cores = [by_core[key] for key in sorted(by_core, key=lambda key: key[0])]
    if len(cores) < count:
        cores = [[cpu] for core in cores for cpu in core]
    quota_cores = _quota_per_share(host, count) or len(cores)
    shares = []
    for number in range(count):
        start = number * len(cores) // count
        own = cores[start : max(start + 1, (number + 1) * len(cores) // count)]
        shares.append(CoreShare(frozenset().union(*own), min(len(own), quota_cores)))
    return shares


@contextmanager
def running_on(cpus: Collection[int] | None) -> Iterator[None]:
    """Sets this thread's CPU affinity for the block. Processes started in it keep that affinity."""
    if cpus is None or not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _quota_per_share(host: Host, count: int) -> int | None:
    match (host.read("/sys/fs/cgroup/cpu.max") or "").split():
        case [quota, period] if quota.isdecimal():
            return max(1, int(quota) // int(period) // count)
    return None
