"""The two memory checks of a start: estimated before the download, measured after loading."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from engine._errors import ConfigError
from engine._settings import Settings
from engine.contract import CacheBudget, WorkerConfig
from engine.runtime.memory import cache_plan, messages
from engine.runtime.memory.planner import Plan, Planner
from engine.runtime.memory.search import find_remedy
from engine.runtime.startup.planning import default_context

logger = logging.getLogger(__name__)


def check_before_loading(planner: Planner, plan: Plan) -> None:
    """It stops only what cannot run. What is just likely to fail gets a warning."""
    settings, estimate = plan.settings, plan.estimate
    name, length = plan.choice.selection.name, plan.choice.config.max_model_len
    if not estimate.fits:
        shortest = estimate if settings.fixed_length() else estimate.with_length(1)
        if estimate.requested_bytes and not shortest.fits_one_request:
            if estimate.is_reliable:
                raise ConfigError(messages.shortfall(estimate))
            return  # The worker will know the size of a block.
        text = f"{messages.shortfall(estimate)} {messages.advice(find_remedy(planner, settings))}"
        if shortest.surely_too_large:
            raise ConfigError(f"{settings.model} does not fit on {name}. {text}")
        logger.warning("%s may not fit on %s. %s", settings.model, name, text)
    elif not estimate.within_share:
        logger.warning("%s", messages.past_share(estimate))
    if settings.fixed_length():
        return
    if plan.wanted_len < (whole := default_context(planner.definition)):
        logger.log(_level(settings), messages.platforms_default(name, plan.wanted_len, whole))
    if length < plan.wanted_len:
        _log_shortened(settings, length, plan.wanted_len)


def with_context_that_fits(
    settings: Settings, config: WorkerConfig, budgets: Sequence[CacheBudget]
) -> WorkerConfig:
    """Shortens the context in core only. To the workers it is an upper bound, so theirs stays.

    Static shapes would be compiled for that one all the same, and so are not shortened here.
    """
    if settings.fixed_length() or config.capabilities.static_shapes:
        return config
    budget, requested = cache_plan.common_budget(budgets, config), settings.kv_cache_memory_bytes
    if cache_plan.fits_one_request(budget, config, requested, settings.enable_prefix_caching):
        return config
    if not (length := cache_plan.longest_context(budget, config, requested)):
        return config
    _log_shortened(settings, length, config.max_model_len)
    return replace(config, max_model_len=length)


def _log_shortened(settings: Settings, length: int, wanted: int) -> None:
    more = "`engine doctor MODEL` with the same flags shows whether others give more."
    logger.log(_level(settings), "%s %s", messages.shortened(length, wanted), more)


def _level(settings: Settings) -> int:
    return logging.WARNING if settings.max_model_len is None else logging.INFO
