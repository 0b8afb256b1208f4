"""How the memory that the workers can spare is cut into blocks."""

import logging
from collections.abc import Sequence

from engine._errors import ConfigError
from engine.contract import CacheBudget, CachePlan, WorkerConfig

logger = logging.getLogger(__name__)


def plan_cache(
    budgets: Sequence[CacheBudget], config: WorkerConfig, requested_bytes: int | None
) -> CachePlan:
    block_size = config.capabilities.block_size
    block_bytes = max(budget.block_bytes for budget in budgets)
    per_request = -(-config.max_model_len // block_size)
    size = requested_bytes or max(0, min(budget.free_bytes for budget in budgets))
    usable = size // block_bytes - 1  # One is the scratch block.
    if requested_bytes and size * block_size >= config.max_model_len * block_bytes:
        # It holds a request's tokens, so it is rounded up to this platform's whole blocks.
        usable = max(usable, per_request)
    if usable < per_request:
        shorter = f", or lower --max-model-len to {usable * block_size}" if usable > 0 else ""
        raise ConfigError(
            f"The KV cache has {size:,} bytes, too few for one request of {config.max_model_len} "
            f"tokens. Give it --kv-cache-memory-bytes {(per_request + 1) * block_bytes}{shorter}."
        )
    if requested_bytes is None:
        usable = min(usable, per_request * config.max_num_seqs)
    megabytes = (usable + 1) * block_bytes / 2**20
    logger.info("KV cache: %s tokens in %.0f MiB.", f"{usable * block_size:,}", megabytes)
    return CachePlan(num_blocks=usable + 1)
