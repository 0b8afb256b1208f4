"""What `engine doctor MODEL` finds, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import Unsupported
from engine.models.ladder.lowering import rung
from engine.runtime.images.setup import image_refusal, vision_of
from engine.runtime.memory import cache_plan, messages
from engine.runtime.memory.planner import Plan, Planner
from engine.runtime.memory.search import Remedy, find_remedy
from engine.runtime.startup.planning import default_context


@dataclass(frozen=True, kw_only=True)
class Forecast:
    fits: bool | None = False
    """None if the devices' memory is not known."""
    problem: str | None = None
    figures: dict[str, Any] | None = None
    """None if these settings are refused."""
    warnings: list[str] = field(default_factory=list)
    remedy: Remedy | None = None
    """Flags with which it fits, or gets a longer context."""


def forecast(planner: Planner, settings: Settings) -> Forecast:
    try:
        plan = planner.plan(settings)
    except (ConfigError, Unsupported) as refusal:
        return Forecast(problem=str(refusal), remedy=find_remedy(planner, settings))
    estimate, figures, warnings = plan.estimate, _figures(planner, plan), _warnings(planner, plan)
    if not estimate.fits:
        remedy = find_remedy(planner, settings)
        problem = messages.shortfall(estimate) + ("" if remedy else f" {messages.advice(None)}")
        return Forecast(problem=problem, figures=figures, warnings=warnings, remedy=remedy)
    remedy = None
    if plan.max_model_len < plan.wanted_len or not estimate.within_share:
        remedy = find_remedy(planner, settings, keep_precision=True)
    return Forecast(
        fits=None if estimate.usable_bytes is None else True,
        figures=figures,
        warnings=warnings,
        remedy=remedy if remedy and remedy.changes else None,
    )


def _figures(planner: Planner, plan: Plan) -> dict[str, Any]:
    estimate, config = plan.estimate, plan.estimate.config
    memory, capabilities = estimate.memory, plan.choice.config.capabilities
    number, meaning = rung(planner.definition, config.model)
    cache = estimate.cache() if estimate.fits and estimate.usable_bytes else None
    return {
        "platform": plan.choice.selection.name,
        "architecture": config.model.architecture,
        "task": pooler.task if (pooler := planner.definition.pooler) else "generate",
        "takes_images": config.model.input_size is not None,
        "rung": int(number),
        "rung_meaning": meaning,
        "dtype": config.dtype,
        "quantization": config.quantization,
        "kv_cache_dtype": config.kv_cache_dtype or config.dtype,
        "tensor_parallel_size": config.world_size,
        "data_parallel_size": plan.settings.data_parallel_size,
        "device_bytes": memory.device_bytes,
        "usable_bytes": estimate.usable_bytes,
        "weight_bytes": memory.weight_bytes,
        "working_bytes": memory.working_bytes,
        "request_bytes": estimate.min_cache_bytes,
        "cache_bytes": cache and cache_plan.bytes_of(cache, estimate.budget),
        "cache_tokens": cache and (cache.num_blocks - 1) * capabilities.block_size,
        "max_model_len": config.max_model_len,
        "concurrency": cache and cache_plan.max_concurrency(cache, config),
        "graphs": [asdict(bucket) for bucket in capabilities.buckets],
    }


def _warnings(planner: Planner, plan: Plan) -> list[str]:
    estimate, settings, name = plan.estimate, plan.settings, plan.choice.selection.name
    found = [f"{other} was passed over: {why}" for other, why in plan.choice.refusals.items()]
    whole = default_context(planner.definition)
    if not settings.fixed_length() and plan.wanted_len < whole:
        found.append(messages.platforms_default(name, plan.wanted_len, whole))
    if plan.max_model_len < plan.wanted_len:
        found.append(messages.shortened(plan.max_model_len, plan.wanted_len))
    if estimate.fits and not estimate.within_share:
        found.append(messages.past_share(estimate))
    if estimate.config.model.input_size:
        found.append("The vision tower runs in the host's memory, and is not counted here.")
    elif vision_of(planner.definition):
        found.append(str(image_refusal(planner.definition, settings, estimate.config)))
    if estimate.usable_bytes is None:
        found.append("The devices' memory is not known. Give it, as in --device-memory 24G.")
    if settings.distributed_executor_backend == "ray":
        found.append("The cluster is not asked: its devices are taken to be like this host's.")
    elif not estimate.is_reliable:
        found.append(f"The platform {name} gives no figures of its own, so these are generic ones.")
    return [*found, *filter(None, [estimate.memory.caveat])]
