"""Whether a rank's weights and cache will fit, by the rules that workers size their caches with."""

from dataclasses import dataclass, replace
from functools import cached_property

from engine.contract import CacheBudget, CachePlan, MemoryEstimate, WorkerConfig
from engine.platforms.host_memory import HostMemory
from engine.runtime.memory import cache_plan
from engine.runtime.memory.counting import min_weight_bytes
from engine.scheduling.groups import group_windows
from engine.sdk._host_memory import default_cache_bytes


@dataclass(frozen=True, kw_only=True)
class Estimate:
    config: WorkerConfig
    memory: MemoryEstimate
    host: HostMemory | None
    requested_bytes: int | None
    """--kv-cache-memory-bytes"""
    prefix_caching: bool
    is_reliable: bool
    """The platform gave the figures, and they are for the devices that will run the model."""
    replicas: int = 1
    """Those on this host."""

    def with_length(self, max_model_len: int) -> "Estimate":
        """For a worker that was loaded for a longer context."""
        return replace(self, config=replace(self.config, max_model_len=max_model_len))

    @property
    def usable_bytes(self) -> int | None:
        """What one rank may fill, if that is known. Ranks on a host share what it has free."""
        if self.memory.on_host:
            return self._part_of(self.host.available) if self.host else None
        share = 1 if self.requested_bytes else self.config.memory_utilization
        return self.memory.device_bytes and int(self.memory.device_bytes * share)

    @cached_property
    def budget(self) -> CacheBudget:
        """`free_bytes` is all that is left for the cache. With unknown memory it is enough."""
        sizes = [0] * len(group_windows(self.config.model))
        for layer, size in zip(self.config.model.layers, self.memory.block_bytes, strict=True):
            sizes[layer.cache_group] += size
        budget = CacheBudget(
            free_bytes=0,
            block_bytes=sizes[0],
            group_block_bytes=tuple(sizes[1:]),
            slot_bytes=self.memory.slot_bytes,
        )
        if (usable := self.usable_bytes) is None:
            free = max(self.requested_bytes or 0, cache_plan.min_bytes(budget, self.config))
        else:
            free = usable - self.memory.weight_bytes - self.memory.working_bytes
            if self.memory.on_host and not self.requested_bytes:
                free = int(free * self.config.memory_utilization)
        return replace(budget, free_bytes=max(0, free))

    @property
    def min_cache_bytes(self) -> int:
        """For one request of full length."""
        return cache_plan.min_bytes(self.budget, self.config, self.prefix_caching)

    @property
    def fits_one_request(self) -> bool:
        return cache_plan.fits_one_request(
            self.budget, self.config, self.requested_bytes, self.prefix_caching
        )

    @property
    def fits(self) -> bool:
        return self.fits_one_request and (self.requested_bytes or 0) <= self.budget.free_bytes

    @property
    def within_share(self) -> bool:
        """Whether the cache is no larger than the platform advises."""
        if self.memory.cache_share >= 1 or not self.memory.device_bytes:
            return True
        return (self.requested_bytes or self.min_cache_bytes) <= self._share_bytes

    @property
    def surely_too_large(self) -> bool:
        """Even with nothing for a step, and with no other program on the device."""
        if not self.is_reliable:
            return False
        needed = min_weight_bytes(self.memory) + (self.requested_bytes or self.min_cache_bytes)
        if not self.memory.on_host:
            return self.usable_bytes is not None and needed > self.usable_bytes
        # With --kv-cache-memory-bytes a host may overcommit: mapped weights, and untouched cache.
        if self.host is None or self.requested_bytes:
            return False
        return needed > self._part_of(self.host.total + self.host.swap)

    def cache(self) -> CachePlan:
        """The cache that it will get, if it `fits`."""
        budget = self.budget
        if self.memory.on_host:
            sizes = [budget.block_bytes, *budget.group_block_bytes]
            usual = default_cache_bytes(self.config, sizes, budget.slot_bytes)
        else:
            usual = max(self._share_bytes, self.min_cache_bytes)
        budget = replace(budget, free_bytes=min(budget.free_bytes, usual))
        return cache_plan.split(budget, self.config, self.requested_bytes, self.prefix_caching)

    def _part_of(self, host_bytes: int) -> int:
        """One rank's, in which weights that the replicas share count whole."""
        shared = self.memory.weight_bytes if self.memory.shared_weights else 0
        for_all_replicas = host_bytes // self.config.world_size
        return min(for_all_replicas, shared + (for_all_replicas - shared) // self.replicas)

    @property
    def _share_bytes(self) -> int:
        share = self.config.memory_utilization * self.memory.cache_share
        return int((self.memory.device_bytes or 0) * share)
