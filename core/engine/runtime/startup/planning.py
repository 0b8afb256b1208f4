"""From the user's settings and a platform's capabilities to what the workers run with."""

import logging
from dataclasses import replace
from typing import cast

from engine._errors import ConfigError
from engine._settings import Settings
from engine._speculation import SpeculativeConfig
from engine.contract import (
    Capabilities,
    Config,
    DType,
    Feature,
    LoraSpec,
    ModelSpec,
    Unsupported,
    WorkerConfig,
)
from engine.models.definition import Definition
from engine.models.ladder.lowering import CACHE_AND_ROPE_FEATURES, EVERY_FEATURE, lowered
from engine.models.pooling.pooler import Pooler
from engine.models.sharding import check_divides
from engine.platforms.cores import allowed_cpus
from engine.platforms.selection import Selection
from engine.runtime.executors.devices import parallel_flags
from engine.runtime.startup.start_cache import cache_root
from engine.scheduling.budget import Limits

logger = logging.getLogger(__name__)

# Logits are the largest tensor of a step, so a prompt is scored this many tokens at a time.
_SCORED_ROWS = 256
_KV_CACHE_ALIASES = {"auto": None, "fp8": "fp8_e4m3"}


def plan_worker(settings: Settings, selection: Selection, definition: Definition) -> WorkerConfig:
    max_model_len = settings.fixed_length() or default_context(definition)
    if max_model_len > definition.max_positions:
        raise ConfigError(
            f"--max-model-len {max_model_len} is past the {definition.max_positions} positions "
            "that this model has. Lower it."
        )
    pooler, step_tokens = definition.pooler, settings.max_num_batched_tokens
    if pooler and pooler.whole:
        step_tokens = max(step_tokens, max_model_len)
    asked = Config(
        dtype=None if settings.dtype == "auto" else cast(DType, settings.dtype),
        quantization=settings.load_time_quantization(),
        kv_cache_dtype=_KV_CACHE_ALIASES.get(settings.kv_cache_dtype, settings.kv_cache_dtype),
        max_model_len=max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=step_tokens,
        memory_utilization=settings.gpu_memory_utilization,
        enforce_eager=settings.enforce_eager,
        simulate=settings.simulate,
        world_size=settings.tensor_parallel_size,
        options=selection.checked_options(settings.platform_option or {}),
    )
    _check_fallback(definition.spec, asked, settings.enable_lora)
    check_divides(definition.spec, asked.world_size)
    if settings.distributed_executor_backend != "ray":
        _check_devices(selection, asked, settings.data_parallel_size)
    model, capabilities = _negotiate(selection, definition, asked, _lora_spec(settings))
    if (
        not settings.fixed_length()
        and 0 < (capabilities.default_max_model_len or 0) < max_model_len
    ):
        shorter = replace(settings, max_model_len=capabilities.default_max_model_len)
        return plan_worker(shorter, selection, definition)
    _check_support(selection.name, capabilities, model, asked)
    if settings.speculation() and capabilities.speculation and not (model.states or pooler):
        _check_speculation(selection.name, capabilities)
    dtype = asked.dtype or capabilities.dtypes[0]
    config = WorkerConfig(
        **{**vars(asked), "dtype": dtype},
        model=model,
        probe=selection.probe,
        capabilities=capabilities,
        max_logit_rows=_max_logit_rows(pooler, asked),
        cache_dir=cache_root() / selection.name,
    )
    if pooler and pooler.whole:
        _check_whole_inputs(selection.name, pooler, config)
    return config


def step_limits(config: WorkerConfig) -> Limits:
    return Limits(
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        max_logit_rows=config.max_logit_rows,
    )


def for_model(settings: Settings, definition: Definition) -> Settings:
    """An input that is pooled in one step can take nothing from the prefix cache."""
    whole = definition.pooler and definition.pooler.whole
    return replace(settings, enable_prefix_caching=False) if whole else settings


def default_context(definition: Definition) -> int:
    return definition.default_positions or definition.max_positions


def long_rope_after(definition: Definition, config: WorkerConfig) -> int | None:
    """A longer sequence takes LongRoPE's long factors, which begin at this row of the tables."""
    return definition.long_rope_after if Feature.ROPE_POSITIONS in config.model.requires else None


def plan_speculation(settings: Settings, config: WorkerConfig) -> SpeculativeConfig | None:
    if (speculation := settings.speculation()) and config.model.states:
        logger.warning(
            "Speculation is off: this model's recurrent state cannot take back a rejected draft. "
            "Drop --speculative-config."
        )
        return None
    if speculation and not config.capabilities.speculation:
        # It is only there for speed, so doing without changes no result.
        cause = "" if settings.kv_cache_dtype == "auto" else ", or try without --kv-cache-dtype"
        logger.warning(
            "Speculation is off: on this platform with these settings it would change the output. "
            "Drop --speculative-config%s.",
            cause,
        )
        return None
    return speculation


def _lora_spec(settings: Settings) -> LoraSpec | None:
    if not settings.enable_lora:
        return None
    return LoraSpec(max_loras=settings.max_loras, max_rank=settings.max_lora_rank)


def _max_logit_rows(pooler: Pooler | None, asked: Config) -> int:
    if pooler is None:
        return max(asked.max_num_seqs, _SCORED_ROWS)
    if pooler.every_row:
        return asked.max_num_batched_tokens
    return asked.max_num_seqs * len(pooler.rows(2))


def _negotiate(
    selection: Selection, definition: Definition, asked: Config, lora: LoraSpec | None
) -> tuple[ModelSpec, Capabilities]:
    """Offers the model's best form, and lowers it until the platform declares all that it needs."""

    def form(features: frozenset[Feature]) -> ModelSpec:
        model = lowered(definition, features, asked.max_model_len, asked.world_size)
        if lora is None:
            return model
        return replace(model, lora=lora, requires=model.requires | {Feature.LORA})

    features = EVERY_FEATURE
    while True:
        model = form(features)
        try:
            capabilities = selection.capabilities(model, asked)
        except Unsupported:
            features -= CACHE_AND_ROPE_FEATURES
            if form(features) == model:
                raise
        else:
            features &= capabilities.features
            if form(features) == model:
                return model, capabilities


def _check_fallback(model: ModelSpec, asked: Config, enable_lora: bool) -> None:
    flags = {
        "--tensor-parallel-size": (asked.world_size > 1, ""),
        "--quantization": (asked.quantization, ""),
        "--enable-lora": (enable_lora, ", or merge one adapter at load: engine serve ADAPTER"),
    }
    for flag, (given, other_way) in flags.items():
        if given and Feature.TORCH_MODULES in model.requires:
            raise Unsupported(
                f"{model.architecture} runs on transformers' code, where {flag} is not "
                f"implemented. Drop it{other_way}."
            )


def _check_devices(selection: Selection, asked: Config, replicas: int) -> None:
    if selection.platform.accelerator and not asked.simulate:
        needed, found = asked.world_size * replicas, len(selection.probe.devices)
        count = "as many" if needed in (asked.world_size, replicas) else needed
        lack = f"{count} devices, and the platform {selection.name} has {found} on this host"
    else:
        needed, found = replicas, len(allowed_cpus())
        lack = f"a CPU for each replica, and this process may use {found}"
    if found < needed:
        raise ConfigError(
            f"{parallel_flags(asked.world_size, replicas)} needs {lack}. Lower it, or span hosts "
            "with --distributed-executor-backend ray."
        )


def _check_support(name: str, capabilities: Capabilities, model: ModelSpec, asked: Config) -> None:
    for flag, value, offered in (
        ("--dtype", asked.dtype, capabilities.dtypes),
        ("--quantization", asked.quantization, capabilities.quantizations),
        ("--kv-cache-dtype", asked.kv_cache_dtype, capabilities.kv_cache_dtypes),
    ):
        if value and value not in offered:
            others = f", or use one of: {', '.join(offered)}" if offered else ""
            raise Unsupported(f"The platform {name} cannot run {flag} {value}. Drop it{others}.")
    if asked.world_size > 1 and Feature.TENSOR_PARALLEL not in capabilities.features:
        raise Unsupported(
            f"The platform {name} cannot split a model over several devices. "
            "Drop --tensor-parallel-size."
        )
    if model.lora and Feature.LORA not in capabilities.features:
        raise Unsupported(
            f"The platform {name} lacks the feature lora, so it cannot run --enable-lora. "
            "Drop it, and give one adapter as the model, which merges it into its base."
        )
    if missing := model.requires - capabilities.features:
        raise Unsupported(
            f"The platform {name} cannot run {model.architecture}, which needs "
            f"{', '.join(sorted(missing))}. Use another model or platform."
        )
    if asked.quantization and Feature.TORCH_MODULES in model.requires:
        raise Unsupported(
            f"The platform {name} lacks ops that {model.architecture} calls, and the torch code "
            "in their place does not apply --quantization. Drop it, or upgrade the plugin."
        )
    # Any bucket with the full context can carry any request, if need be a token at a time.
    longest = max((bucket.context_len for bucket in capabilities.buckets), default=0)
    if capabilities.static_shapes and longest < asked.max_model_len:
        raise Unsupported(
            f"The buckets of the platform {name} hold {longest} tokens at most, and a request "
            f"may have {asked.max_model_len}. Lower --max-model-len."
        )


def _check_whole_inputs(name: str, pooler: Pooler, config: WorkerConfig) -> None:
    length = config.max_model_len
    rows = len(pooler.rows(length))
    if step_limits(config).longest_chunk(config.capabilities, length, rows) < length:
        raise Unsupported(
            f"{config.model.architecture} pools an input in one step, and no bucket of the "
            f"platform {name} takes {length} tokens at once. Lower --max-model-len."
        )


def _check_speculation(name: str, capabilities: Capabilities) -> None:
    fits = any(bucket.query_len > 1 and bucket.logit_rows > 1 for bucket in capabilities.buckets)
    if capabilities.static_shapes and not fits:
        raise Unsupported(
            f"No bucket of the platform {name} can check several tokens in one step. "
            "Drop --speculative-config."
        )
