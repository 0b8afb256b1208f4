"""Finds the platform that runs this model with these settings, among those that were selected."""

import logging

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import EngineError, Unsupported, WorkerConfig
from engine.models.definition import Definition
from engine.models.ladder.forms import rung
from engine.platforms.selection import Selection
from engine.runtime.planning import long_rope_after, plan_worker

logger = logging.getLogger(__name__)


def first_that_fits(
    settings: Settings, selection: Selection, definition: Definition
) -> tuple[Selection, WorkerConfig]:
    candidates = [selection, *selection.alternatives]
    options = (settings.platform_option or {}).keys()
    # An option says which platform is meant, so one that lacks it is no substitute.
    meant = [item for item in candidates if options <= item.platform.options.keys()]
    refusals: dict[str, EngineError] = {}
    for candidate in meant or candidates:
        try:
            config = plan_worker(settings, candidate, definition)
        except (Unsupported, ConfigError) as refusal:
            refusals[candidate.name] = refusal
            continue
        if refusals:
            logger.warning("Running on %s instead. %s", candidate.name, _listed(refusals, " "))
        elif candidate is not selection:
            given = ", ".join(options)
            logger.info("Running on %s instead, which has the option %s.", candidate.name, given)
        chose = f", which {candidate.name} chose" if settings.dtype == "auto" else ""
        logger.info("dtype: %s%s.", config.dtype, chose)
        _log_form(candidate.name, definition, config)
        return candidate, config
    *_, last = refusals.values()
    if len(set(map(str, refusals.values()))) == 1:
        raise last
    kind = Unsupported if isinstance(last, Unsupported) else ConfigError
    raise kind("No platform here runs this model with these settings.\n" + _listed(refusals, "\n"))


def _log_form(platform: str, definition: Definition, config: WorkerConfig) -> None:
    name, original = definition.spec.architecture, definition.long_rope_after
    logger.info("%s on %s takes rung %d: %s.", name, platform, *rung(definition, config.model))
    if original and original < config.max_model_len and not long_rope_after(definition, config):
        logger.warning(
            "The platform %s cannot switch LongRoPE's factors, so short sequences get the long "
            "ones too, which changes their results. For those, give --max-model-len %d.",
            platform,
            original,
        )


def _listed(refusals: dict[str, EngineError], separator: str) -> str:
    return separator.join(f"{name}: {refusal}" for name, refusal in refusals.items())
