"""What a start and `engine doctor MODEL` both say about memory."""

from engine.runtime.memory import cache_plan
from engine.runtime.memory.estimate import Estimate
from engine.runtime.memory.search import Remedy


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 1 << 30 else f"{count / 2**20:.1f} MiB"


def shortfall(estimate: Estimate) -> str:
    """Why it does not fit."""
    memory, config, requested = estimate.memory, estimate.config, estimate.requested_bytes
    if requested and not estimate.fits_one_request:
        return cache_plan.too_small_message(estimate.budget, config, requested)
    cache = (
        f"the cache {size(requested)}"
        if requested
        else (f"one request of {config.max_model_len:,} tokens {size(estimate.min_cache_bytes)}")
    )
    ranks = config.world_size * estimate.replicas
    usable = size(estimate.usable_bytes or 0)
    if memory.on_host:
        has = f"the host has {usable} free{' for each' if ranks > 1 else ''}"
    else:
        has = f"it may use {usable} of the device's {size(memory.device_bytes or 0)}"
    kind = "ranks" if config.world_size > 1 else "replicas"
    rank = f"For each of {ranks} {kind} the" if ranks > 1 else "The"
    return (
        f"{rank} weights take {size(memory.weight_bytes)}, steps {size(memory.working_bytes)} and "
        f"{cache}, and {has}."
    )


def shortened(length: int, wanted: int) -> str:
    return f"The context is {length:,} tokens, the longest that fits, and not {wanted:,}."


def platforms_default(platform: str, length: int, whole: int) -> str:
    return (
        f"On {platform} the context is at most {length:,} tokens by default, and not the model's "
        f"{whole:,}. For a longer one, give --max-model-len a number."
    )


def past_share(estimate: Estimate) -> str:
    return (
        f"The KV cache takes over {estimate.memory.cache_share:.0%} of the device's usable memory, "
        "which is more than this platform advises."
    )


def advice(remedy: Remedy | None) -> str:
    if remedy is None:
        return (
            "No number of this host's devices, precision or context makes it fit. "
            "Use a smaller model, or a host with more free memory."
        )
    return f"It fits with {remedy.flags}, for a context of {remedy.plan.max_model_len:,} tokens."
