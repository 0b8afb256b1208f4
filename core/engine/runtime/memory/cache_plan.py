"""How the workers' free memory is split among cache groups and state slots."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from engine._errors import ConfigError
from engine.contract import CacheBudget, CachePlan, EngineError, WorkerConfig
from engine.runtime.memory.advice import smaller_model
from engine.scheduling.groups import group_windows

logger = logging.getLogger(__name__)

# The split is fixed at start, so it is made for conversations of this many tokens.
_TYPICAL_TOKENS = 8192
# A sequence's own, and the snapshots after its prompt and its output.
_SLOTS_PER_CONVERSATION = 3
# Windows and slots are kept for this many at most, besides those that may run.
_IDLE_CONVERSATIONS = 16


def plan_cache(
    budgets: Sequence[CacheBudget],
    config: WorkerConfig,
    requested_bytes: int | None,
    prefix_caching: bool = True,
) -> CachePlan:
    budget, block_size = common_budget(budgets, config), config.capabilities.block_size
    if not fits_one_request(budget, config, requested_bytes, prefix_caching):
        raise ConfigError(too_small_message(budget, config, requested_bytes))
    plan = split(budget, config, requested_bytes, prefix_caching)
    parts = [
        f"{(blocks - 1) * block_size:,} tokens" + (f" for windows of {window:,}" if window else "")
        for blocks, window in zip(_blocks(plan), group_windows(config.model), strict=True)
    ]
    if plan.num_slots:
        parts.append(f"recurrent state for {plan.num_slots - 1} sequences or snapshots")
    logger.info("KV cache: %s in %.0f MiB.", ", and ".join(parts), bytes_of(plan, budget) / 2**20)
    return plan


def split(
    budget: CacheBudget, config: WorkerConfig, requested_bytes: int | None, prefix_caching: bool
) -> CachePlan:
    """The plan for a cache that `fits_one_request`."""

    def bytes_for(conversations: int) -> int:
        return bytes_of(_plan_for(conversations, config, prefix_caching), budget)

    size = max(requested_bytes or budget.free_bytes, bytes_for(0))
    counts = range(config.max_num_seqs + _IDLE_CONVERSATIONS + 1)
    plan = _plan_for(bisect_right(counts, size, key=bytes_for) - 1, config, prefix_caching)
    # The rest goes to group 0, where long contexts need it.
    num_blocks = plan.num_blocks + (size - bytes_of(plan, budget)) // budget.block_bytes
    if requested_bytes is None:
        num_blocks = min(num_blocks, 1 + _max_useful_blocks(config, prefix_caching))
    return replace(plan, num_blocks=num_blocks)


def min_bytes(budget: CacheBudget, config: WorkerConfig, prefix_caching: bool = True) -> int:
    return bytes_of(_plan_for(0, config, prefix_caching), budget)


def fits_one_request(
    budget: CacheBudget,
    config: WorkerConfig,
    requested_bytes: int | None,
    prefix_caching: bool = True,
) -> bool:
    """One of full length."""
    if requested_bytes is None:
        return budget.free_bytes >= min_bytes(budget, config, prefix_caching)
    # A size that holds a request's tokens is rounded up to this platform's whole blocks.
    return requested_bytes >= _unrounded_bytes(_plan_for(0, config, prefix_caching), budget, config)


def longest_context(budget: CacheBudget, config: WorkerConfig, requested_bytes: int | None) -> int:
    """For a cache that does not hold the configured one. It is in whole blocks, and may be 0."""
    block_size = config.capabilities.block_size
    return block_size * bisect_right(
        range(block_size, config.max_model_len, block_size),
        requested_bytes or budget.free_bytes,
        key=lambda length: min_bytes(budget, replace(config, max_model_len=length)),
    )


def max_concurrency(plan: CachePlan, config: WorkerConfig) -> int:
    """How many requests of full length can be generating at once."""
    size, request = config.capabilities.block_size, _request_blocks(config)
    counts = [
        (blocks - 1) // (min(request, window // size + 2) if window else request)
        for blocks, window in zip(_blocks(plan), group_windows(config.model), strict=True)
    ]
    return min(config.max_num_seqs, *counts, *([plan.num_slots - 1] if plan.num_slots else []))


def common_budget(budgets: Sequence[CacheBudget], config: WorkerConfig) -> CacheBudget:
    """All ranks get one plan, so it must fit each."""
    groups = len(group_windows(config.model))
    for budget in budgets:
        if (given := 1 + len(budget.group_block_bytes)) != groups:
            raise EngineError(
                f"The model has {groups} cache groups, and the worker gave block sizes for "
                f"{given}. The plugin must fill in CacheBudget.group_block_bytes, or not declare "
                "Feature.CACHE_GROUPS."
            )
    by_group = zip(*(budget.group_block_bytes for budget in budgets), strict=True)
    return CacheBudget(
        free_bytes=min(budget.free_bytes for budget in budgets),
        block_bytes=max(budget.block_bytes for budget in budgets),
        group_block_bytes=tuple(map(max, by_group)),
        slot_bytes=max(budget.slot_bytes for budget in budgets),
    )


def _plan_for(conversations: int, config: WorkerConfig, prefix_caching: bool = True) -> CachePlan:
    """Enough for this many typical conversations, and at least for one request of full length."""
    size, request = config.capabilities.block_size, _request_blocks(config)
    typical = min(request, -(-_TYPICAL_TOKENS // size))

    def usable_blocks(window: int | None) -> int:
        if window is None:
            return max(request, conversations * typical)
        # Blocks are freed only after their step, and the next may be scheduled by then.
        prefill = (window + 2 * config.max_num_batched_tokens) // size + 2
        # A conversation keeps a window at the end of its prompt and of its output.
        return min(request, prefill) + conversations * min(typical, 2 * (window // size + 2))

    limit = _max_useful_blocks(config, prefix_caching)
    # Each count has one more, for scratch.
    first, *others = (1 + min(limit, usable_blocks(w)) for w in group_windows(config.model))
    slots = _SLOTS_PER_CONVERSATION * max(1, conversations)
    if not prefix_caching:
        slots = min(slots, config.max_num_seqs)
    num_slots = 1 + slots if config.model.states else 0
    return CachePlan(num_blocks=first, group_blocks=tuple(others), num_slots=num_slots)


def too_small_message(
    budget: CacheBudget, config: WorkerConfig, requested_bytes: int | None
) -> str:
    needed, remedies = min_bytes(budget, config), []
    if requested_bytes and needed <= budget.free_bytes:
        remedies.append(f"give it --kv-cache-memory-bytes {needed}")
    if length := longest_context(budget, config, requested_bytes):
        remedies.append(f"lower --max-model-len to {length}")
    if requested_bytes and not remedies and longest_context(budget, config, None):
        remedies.append("drop --kv-cache-memory-bytes, and give --max-model-len auto")
    remedy = f"{', or '.join(remedies).capitalize()}." if remedies else smaller_model(config)
    state = " and its recurrent state" if config.model.states else ""
    return (
        f"The KV cache has {requested_bytes or max(0, budget.free_bytes):,} bytes, too few for one "
        f"request of {config.max_model_len} tokens{state}, which takes {needed:,}. {remedy}"
    )


def _max_useful_blocks(config: WorkerConfig, prefix_caching: bool) -> int:
    """More blocks of a group than this would never be used."""
    request = _request_blocks(config)
    limit = request * config.max_num_seqs
    if prefix_caching or not config.model.output_size:
        return limit
    # A pooled input gives its blocks back after its last step, and two steps are in flight.
    two_steps = 2 * config.max_num_batched_tokens // config.capabilities.block_size
    return min(limit, request + two_steps + config.max_num_seqs)


def _request_blocks(config: WorkerConfig) -> int:
    return -(-config.max_model_len // config.capabilities.block_size)


def _blocks(plan: CachePlan) -> tuple[int, ...]:
    return plan.num_blocks, *plan.group_blocks


def _by_group(plan: CachePlan, budget: CacheBudget) -> list[tuple[int, int]]:
    """The number of blocks, and the bytes of one."""
    return list(zip(_blocks(plan), (budget.block_bytes, *budget.group_block_bytes), strict=True))


def bytes_of(plan: CachePlan, budget: CacheBudget) -> int:
    kv_bytes = sum(blocks * block_bytes for blocks, block_bytes in _by_group(plan, budget))
    return kv_bytes + plan.num_slots * budget.slot_bytes


def _unrounded_bytes(plan: CachePlan, budget: CacheBudget, config: WorkerConfig) -> float:
    """Without the scratch blocks, and the part of its last block that a request cannot fill."""
    exact = config.max_model_len / config.capabilities.block_size
    kv_bytes = sum(min(blocks - 1, exact) * each for blocks, each in _by_group(plan, budget))
    return kv_bytes + plan.num_slots * budget.slot_bytes
