"""Plans a start with given settings, down to its context and memory. It logs and loads nothing."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import SupportsMemoryEstimate, Unsupported, WorkerConfig
from engine.models.definition import Definition
from engine.platforms.host_memory import HostMemory
from engine.platforms.selection import Selection
from engine.runtime.executors.devices import rank_configs
from engine.runtime.executors.launch import check_backend
from engine.runtime.memory.counting import plain_estimate
from engine.runtime.memory.estimate import Estimate
from engine.runtime.startup.model_reader import ModelReader
from engine.runtime.startup.planning import for_model, plan_worker
from engine.runtime.startup.platform_choice import PlatformChoice, first_that_runs

_LENGTH_STEP = 256


@dataclass(frozen=True)
class Plan:
    settings: Settings
    choice: PlatformChoice
    estimate: Estimate
    """For the context that it is expected to get. The workers' may be longer."""
    wanted_len: int
    """The context, if there were memory enough."""

    @property
    def max_model_len(self) -> int:
        return self.estimate.config.max_model_len


@dataclass(frozen=True)
class Planner:
    selection: Selection
    definition: Definition
    reader: ModelReader
    host: HostMemory | None
    device_bytes: int | None = None
    """A device's memory, in place of what the platform says."""

    def plan(self, settings: Settings) -> Plan:
        """Raises what a start would, but never for lack of memory."""
        settings = for_model(settings, self.definition)
        choice = first_that_runs(settings, self.selection, self.definition)
        check_backend(settings, choice.config.capabilities)
        whole = self._estimate(settings, choice.selection, choice.config)
        _check_replicas(choice, whole)
        wanted = choice.config.max_model_len
        if settings.fixed_length() or _advisable(whole):
            return Plan(settings, choice, whole, wanted)
        if not _shortens_before_loading(whole):
            return Plan(settings, choice, _longest(whole.with_length, wanted) or whole, wanted)
        # A generic estimate may be too high, so it shortens a context only when asked to.
        has_figures = isinstance(choice.selection.platform, SupportsMemoryEstimate)
        if not has_figures and settings.max_model_len is None:
            return Plan(settings, choice, whole, wanted)

        def replanned(length: int) -> Estimate:
            eager = choice.config.enforce_eager
            shorter = replace(settings, max_model_len=length, enforce_eager=eager)
            config = plan_worker(shorter, choice.selection, self.definition)
            return self._estimate(settings, choice.selection, config)

        estimate = _longest(replanned, wanted) or whole
        return Plan(settings, replace(choice, config=estimate.config), estimate, wanted)

    def _estimate(self, settings: Settings, selection: Selection, config: WorkerConfig) -> Estimate:
        platform = selection.platform
        on_ray = settings.distributed_executor_backend == "ray"
        replicas = 1 if on_ray else settings.data_parallel_size
        weights = self.reader.weight_sizes(self.definition, config)
        memory = plain_estimate(
            config,
            weights.for_context(config.max_model_len, config.model.lora),
            platform.accelerator,
            self.host.total if self.host else None,
            replicas,
        )
        is_reliable = False
        if isinstance(platform, SupportsMemoryEstimate):
            memory = platform.refine_memory_estimate(config, memory)
            is_reliable = not on_ray
        host = self.host
        if size := self.device_bytes:
            memory, host = replace(memory, device_bytes=size, caveat=""), HostMemory(size, size, 0)
        return Estimate(
            config=config,
            memory=memory,
            host=host,
            requested_bytes=settings.kv_cache_memory_bytes,
            prefix_caching=settings.enable_prefix_caching,
            is_reliable=is_reliable,
            replicas=replicas,
        )


def _check_replicas(choice: PlatformChoice, estimate: Estimate) -> None:
    platform, replicas = choice.selection.platform, estimate.replicas
    if replicas > 1 and not platform.accelerator and not estimate.memory.on_host:
        raise Unsupported(
            f"With these options the platform {choice.selection.name} runs on one device of its "
            "own choice, which all replicas would share. Drop --data-parallel-size."
        )
    for replica in range(1, replicas):  # The platform may refuse a later one's devices.
        rank_configs(platform, choice.config, replica)


def _shortens_before_loading(estimate: Estimate) -> bool:
    """Other contexts are shortened once the worker has measured its memory.

    That is exact, and does not make the key of compiled artifacts depend on what is free today.
    """
    return estimate.config.capabilities.static_shapes or estimate.memory.cache_share < 1


def _advisable(estimate: Estimate) -> bool:
    # A size that the user gave is the same for any context.
    return estimate.fits and (estimate.within_share or bool(estimate.requested_bytes))


def _longest(estimate_for: Callable[[int], Estimate], wanted: int) -> Estimate | None:
    step = _LENGTH_STEP

    def is_too_long(length: int) -> bool:
        try:
            return not _advisable(estimate_for(length))
        except (Unsupported, ConfigError):  # The platform takes only some lengths.
            return True

    for lengths in range(step, wanted, step), range(16, min(step, wanted), 16):
        if count := bisect_left(lengths, True, key=is_too_long):
            return estimate_for(lengths[count - 1])
    return None
