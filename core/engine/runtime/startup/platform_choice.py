"""Finds the platform that runs this model with these settings, among those that were selected."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import EngineError, Unsupported, WorkerConfig
from engine.models.definition import Definition
from engine.models.ladder.lowering import rung
from engine.platforms.selection import Selection
from engine.runtime.startup.planning import long_rope_after, plan_worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlatformChoice:
    selection: Selection
    config: WorkerConfig
    refusals: Mapping[str, EngineError]
    """Of the platforms that were tried before it."""


def first_that_runs(
    settings: Settings, selection: Selection, definition: Definition
) -> PlatformChoice:
    candidates = [selection, *selection.alternatives]
    options = (settings.platform_option or {}).keys()
    # An option says which platform is meant, so one that lacks it is no substitute.
    meant = [item for item in candidates if options <= item.platform.options.keys()]
    refusals: dict[str, EngineError] = {}
    for candidate in meant or candidates:
        try:
            return PlatformChoice(candidate, _planned(settings, candidate, definition), refusals)
        except (Unsupported, ConfigError) as refusal:
            refusals[candidate.name] = refusal
    *_, last = refusals.values()
    if len(set(map(str, refusals.values()))) == 1:
        raise last
    kind = Unsupported if isinstance(last, Unsupported) else ConfigError
    raise kind("No platform here runs this model with these settings.\n" + _listed(refusals, "\n"))


def log_choice(
    choice: PlatformChoice, settings: Settings, first: Selection, definition: Definition
) -> None:
    name, config = choice.selection.name, choice.config
    if choice.refusals:
        logger.warning("Running on %s instead. %s", name, _listed(choice.refusals, " "))
    elif choice.selection is not first:
        given = ", ".join(settings.platform_option or ())
        logger.info("Running on %s instead, which has the option %s.", name, given)
    if settings.enforce_eager and not config.enforce_eager:
        logger.warning("--enforce-eager has no effect: %s runs only compiled graphs.", name)
    chose = f", which {name} chose" if settings.dtype == "auto" else ""
    logger.info("dtype: %s%s.", config.dtype, chose)
    _log_form(name, definition, config)


def _planned(settings: Settings, candidate: Selection, definition: Definition) -> WorkerConfig:
    try:
        return plan_worker(settings, candidate, definition)
    except Unsupported:
        # Stock manifests carry the flag, and it changes no result.
        if not (settings.enforce_eager and candidate.automatic):
            raise
    return plan_worker(replace(settings, enforce_eager=False), candidate, definition)


def _log_form(platform: str, definition: Definition, config: WorkerConfig) -> None:
    name, original = definition.spec.architecture, definition.long_rope_after
    logger.info("%s on %s takes rung %d: %s.", name, platform, *rung(definition, config.model))
    if pooler := definition.pooler:
        logger.info(
            "Task: %s, with pooling %s, activation %s and size %d, for inputs up to %d tokens.",
            pooler.task,
            "+".join(pooler.modes),
            pooler.last_step(),
            pooler.dimensions or pooler.size,
            config.max_model_len,
        )
    if original and original < config.max_model_len and not long_rope_after(definition, config):
        logger.warning(
            "The platform %s cannot switch LongRoPE's factors, so short sequences get the long "
            "ones too, which changes their results. For those, give --max-model-len %d.",
            platform,
            original,
        )


def _listed(refusals: Mapping[str, EngineError], separator: str) -> str:
    return separator.join(f"{name}: {refusal}" for name, refusal in refusals.items())
