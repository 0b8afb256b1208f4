"""How the memory that the workers can spare is split among cache groups and slots of state."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from engine._errors import ConfigError
from engine.contract import CacheBudget, CachePlan, EngineError, WorkerConfig
from engine.scheduling.groups import group_windows

logger = logging.getLogger(__name__)

# The split is fixed at start, so it is made for conversations of this many tokens.
_USUAL_TOKENS = 8192
# A sequence's own, and the snapshots after its prompt and its answer.
_SLOTS_A_CONVERSATION = 3
# Windows and slots are kept for this many at most, besides those that may run.
_IDLE_CONVERSATIONS = 16


def plan_cache(
    budgets: Sequence[CacheBudget],
    config: WorkerConfig,
    requested_bytes: int | None,
    prefix_caching: bool = True,
) -> CachePlan:
    budget, block_size = _tightest(budgets, config), config.capabilities.block_size
    size = requested_bytes or max(0, budget.free_bytes)

    def plan_for(conversations: int) -> CachePlan:
        return _plan_for(conversations, config, prefix_caching)

    if requested_bytes and size >= _unrounded_bytes(plan_for(0), budget, config):
        # It holds a request's tokens, so it is rounded up to this platform's whole blocks.
        size = max(size, _bytes(plan_for(0), budget))
    if size < _bytes(plan_for(0), budget):
        raise ConfigError(_too_small(size, budget, config, requested_bytes is not None))

    counts = range(config.max_num_seqs + _IDLE_CONVERSATIONS + 1)
    plan = plan_for(bisect_right(counts, size, key=lambda n: _bytes(plan_for(n), budget)) - 1)
    # The rest goes to group 0, where long contexts need it.
    num_blocks = plan.num_blocks + (size - _bytes(plan, budget)) // budget.block_bytes
    if requested_bytes is None:
        num_blocks = min(num_blocks, 1 + _request_blocks(config) * config.max_num_seqs)
    plan = replace(plan, num_blocks=num_blocks)

    parts = [
        f"{(blocks - 1) * block_size:,} tokens" + (f" for windows of {window:,}" if window else "")
        for blocks, window in zip(_blocks(plan), group_windows(config.model), strict=True)
    ]
    if plan.num_slots:
        parts.append(f"recurrent state for {plan.num_slots - 1} sequences or snapshots")
    logger.info("KV cache: %s in %.0f MiB.", ", and ".join(parts), _bytes(plan, budget) / 2**20)
    return plan


def _tightest(budgets: Sequence[CacheBudget], config: WorkerConfig) -> CacheBudget:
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
    """Room for so many usual conversations, and at least for one request of full length."""
    size, request = config.capabilities.block_size, _request_blocks(config)
    usual = min(request, -(-_USUAL_TOKENS // size))

    def usable_blocks(window: int | None) -> int:
        if window is None:
            return max(request, conversations * usual)
        # Blocks are freed only after their step, and the next may be scheduled by then.
        prefill = (window + 2 * config.max_num_batched_tokens) // size + 2
        # A conversation keeps a window at the end of its prompt and of its answer.
        return min(request, prefill) + conversations * min(usual, 2 * (window // size + 2))

    most = request * config.max_num_seqs
    # Each count has one more, for scratch.
    first, *others = (1 + min(most, usable_blocks(w)) for w in group_windows(config.model))
    slots = _SLOTS_A_CONVERSATION * max(1, conversations)
    if not prefix_caching:
        slots = min(slots, config.max_num_seqs)
    num_slots = 1 + slots if config.model.states else 0
    return CachePlan(num_blocks=first, group_blocks=tuple(others), num_slots=num_slots)


def _too_small(size: int, budget: CacheBudget, config: WorkerConfig, requested: bool) -> str:
    def least_bytes(max_model_len: int) -> int:
        return _bytes(_plan_for(0, replace(config, max_model_len=max_model_len)), budget)

    block_size, least = config.capabilities.block_size, least_bytes(config.max_model_len)
    lengths = range(block_size, config.max_model_len, block_size)
    remedy = f"Give it --kv-cache-memory-bytes {least}"
    if not requested:
        remedy += " if there is that much memory"
    if fitting := bisect_right(lengths, size, key=least_bytes):
        remedy += f", or lower --max-model-len to {lengths[fitting - 1]}"
    elif not requested:
        remedy += ", or use a smaller model, --dtype or --quantization"
    return (
        f"The KV cache has {size:,} bytes, too few for one request of {config.max_model_len} "
        f"tokens{' and its recurrent state' if config.model.states else ''}. {remedy}."
    )


def _request_blocks(config: WorkerConfig) -> int:
    return -(-config.max_model_len // config.capabilities.block_size)


def _blocks(plan: CachePlan) -> tuple[int, ...]:
    return plan.num_blocks, *plan.group_blocks


def _by_group(plan: CachePlan, budget: CacheBudget) -> list[tuple[int, int]]:
    """The number of blocks, and the bytes of one."""
    return list(zip(_blocks(plan), (budget.block_bytes, *budget.group_block_bytes), strict=True))


def _bytes(plan: CachePlan, budget: CacheBudget) -> int:
    kv_bytes = sum(blocks * block_bytes for blocks, block_bytes in _by_group(plan, budget))
    return kv_bytes + plan.num_slots * budget.slot_bytes


def _unrounded_bytes(least: CachePlan, budget: CacheBudget, config: WorkerConfig) -> float:
    """Without the scratch blocks, and the part of its last block that a request cannot fill."""
    exact = config.max_model_len / config.capabilities.block_size
    kv_bytes = sum(min(blocks - 1, exact) * each for blocks, each in _by_group(least, budget))
    return kv_bytes + least.num_slots * budget.slot_bytes
