"""Replicas whose ranks have started, and the order in which they load."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from engine.contract import CacheBudget, CachePlan
from engine.runtime.executors.executor import Pending, RankHandle
from engine.runtime.executors.rank import Job


@dataclass(frozen=True)
class PlacedRank:
    handle: RankHandle
    job: Job
    host: str = ""


Replica = Sequence[PlacedRank]


def load(replicas: Sequence[Replica], share_memory: bool) -> list[CacheBudget]:
    """The budgets of all ranks. With `share_memory`, ranks on a host share its memory."""

    def start(rank: PlacedRank) -> Future[Any]:
        job = rank.job
        if share_memory:  # A worker divides what is free only among the ranks of its own replica.
            sharers = sum(rank.host in _hosts(replica) for replica in replicas)
            share = job.config.memory_utilization / sharers
            job = replace(job, config=replace(job.config, memory_utilization=share))
        return rank.handle.call("load", job)

    return _in_waves(replicas, start)


def allocate(replicas: Sequence[Replica], plan: CachePlan) -> None:
    _in_waves(replicas, lambda rank: rank.handle.call("allocate", plan))


def _in_waves(replicas: Sequence[Replica], start: Callable[[PlacedRank], Future[Any]]) -> list[Any]:
    """The first replica, then the first on each other host, and then all the rest at once.

    So one fills each compile cache, be it a host's or shared by all, and the others only read it.
    """
    first, *others = replicas
    seen, leaders, followers = _hosts(first), list[PlacedRank](), list[PlacedRank]()
    for replica in others:
        (followers if _hosts(replica) <= seen else leaders).extend(replica)
        seen |= _hosts(replica)
    waves = filter(None, (first, leaders, followers))
    return [result for wave in waves for result in Pending(list(map(start, wave))).results()]


def _hosts(replica: Replica) -> set[str]:
    return {rank.host for rank in replica}
