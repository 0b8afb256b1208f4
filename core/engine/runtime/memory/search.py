"""Looks for the smallest change of flags with which a model fits. Each is planned as a start is."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from engine._errors import ConfigError
from engine._settings import Settings, flag_name
from engine.contract import Unsupported
from engine.platforms.cores import allowed_cpus
from engine.runtime.memory.cache_plan import bytes_of
from engine.runtime.memory.planner import Plan, Planner

Changes = dict[str, Any]

# A shorter context is advised only if quantizing the weights gives no longer one.
_USEFUL_TOKENS = 4096


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    """New values for fields of `Settings`."""
    plan: Plan

    @property
    def flags(self) -> str:
        return " ".join(f"{flag_name(name)} {value}" for name, value in self.changes.items())


def find_remedy(
    planner: Planner, settings: Settings, keep_precision: bool = False
) -> Remedy | None:
    """More devices come first, then a shorter context, and last what changes the results."""
    shortest: list[Remedy] = []
    for precision in [{}] if keep_precision else _precisions(settings):
        found = [
            remedy
            for changes in _placements(planner, settings)
            if (remedy := _tried(planner, settings, changes | precision))
        ]
        whole = [remedy for remedy in found if not _is_shortened(remedy.plan, settings)]
        if whole:
            return whole[0]
        if found:
            best = max(found, key=lambda remedy: remedy.plan.max_model_len)
            if best.plan.max_model_len >= _USEFUL_TOKENS:
                return best
            shortest.append(best)
    return max(shortest, key=lambda remedy: remedy.plan.max_model_len, default=None)


def _precisions(settings: Settings) -> Iterator[Changes]:
    yield {}
    cache = {"kv_cache_dtype": "auto"} if settings.kv_cache_dtype == "float32" else {}
    if settings.dtype in ("auto", "float32"):
        yield from ({"dtype": dtype, **cache} for dtype in ("bfloat16", "float16"))
    dtype = {"dtype": "auto"} if settings.dtype == "float32" else {}
    for quantization in ("int8", "int4"):
        if settings.quantization not in (quantization, "int4"):
            yield {"quantization": quantization, **dtype, **cache}


def _placements(planner: Planner, settings: Settings) -> Iterator[Changes]:
    defaults, sizes = _defaults_that_free_memory(settings), list(_parallel_sizes(planner, settings))
    for reset in ({}, defaults) if defaults else ({},):
        for ranks, replicas in sizes:
            wanted = {"tensor_parallel_size": ranks, "data_parallel_size": replicas}
            changes: Changes = {k: v for k, v in wanted.items() if v != getattr(settings, k)}
            if ranks * replicas > 1 and settings.distributed_executor_backend == "uni":
                changes["distributed_executor_backend"] = "mp"
            yield changes | reset


def _parallel_sizes(planner: Planner, settings: Settings) -> Iterator[tuple[int, int]]:
    """Ranks from the user's own number up, and then down, since theirs may be refused.

    With each go as many of the user's replicas as there are devices for.
    """
    given, replicas = settings.tensor_parallel_size, settings.data_parallel_size
    on_ray = settings.distributed_executor_backend == "ray"
    on_host = settings.simulate or not planner.selection.platform.accelerator
    devices = len(planner.selection.probe.devices)
    if on_ray:
        devices = planner.definition.spec.layers[0].heads
    if on_host:
        devices = 1  # Ranks on one host share its memory.
    for ranks in [given, *range(given + 1, devices + 1), *range(min(given - 1, devices), 0, -1)]:
        if on_ray:
            yield ranks, replicas
        elif on_host:
            yield from ((ranks, n) for n in range(min(replicas, len(allowed_cpus())), 0, -1))
        else:
            yield ranks, max(1, min(replicas, devices // ranks))


def _defaults_that_free_memory(settings: Settings) -> Changes:
    """For the limits that the user has set so that they leave less memory."""
    steps = ("max_num_batched_tokens", "max_num_seqs")
    names = [name for name in steps if getattr(settings, name) > getattr(Settings, name)]
    if settings.gpu_memory_utilization < Settings.gpu_memory_utilization:
        names.append("gpu_memory_utilization")
    return {name: getattr(Settings, name) for name in names}


def _tried(planner: Planner, settings: Settings, changes: Changes) -> Remedy | None:
    lengths: list[Changes] = [{}, {"max_model_len": "auto"}] if settings.fixed_length() else [{}]
    for length in lengths:
        with suppress(Unsupported, ConfigError):
            changed = changes | length
            plan = planner.plan(replace(settings, **changed))
            if settings.kv_cache_memory_bytes and not _fits_unshortened(plan):
                changed |= _cache_that_fits(planner, plan.settings)
                plan = planner.plan(replace(settings, **changed))
            if plan.estimate.fits and plan.estimate.within_share:
                return Remedy(changed, plan)
    return None


def _cache_that_fits(planner: Planner, settings: Settings) -> Changes:
    """A flag can be given another value, but one in a configuration file cannot be dropped."""
    estimate = planner.plan(replace(settings, kv_cache_memory_bytes=None)).estimate
    if not estimate.fits:
        return {}
    return {"kv_cache_memory_bytes": bytes_of(estimate.cache(), estimate.budget)}


def _fits_unshortened(plan: Plan) -> bool:
    estimate = plan.estimate
    return estimate.fits and estimate.within_share and plan.max_model_len == plan.wanted_len


def _is_shortened(plan: Plan, settings: Settings) -> bool:
    return plan.max_model_len < (settings.fixed_length() or plan.wanted_len)
