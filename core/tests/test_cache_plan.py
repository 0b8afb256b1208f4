"""How the cache's memory is split, at the sizes of real models."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from engine import ConfigError, EngineError
from engine.contract import (
    CacheBudget,
    CachePlan,
    Capabilities,
    ConvSpec,
    Feature,
    LayerSpec,
    ModelSpec,
    WorkerConfig,
)
from engine.runtime.memory.cache_plan import plan_cache
from engine.sdk._host_memory import min_cache_bytes

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def make_config(windows, recurrent=False, block_size=16, **settings):
    layer = {"heads": 1, "kv_heads": 1, "head_size": 8, "scale": 1.0}
    model = ModelSpec(
        architecture="Test",
        vocab_size=8,
        hidden_size=8,
        layers=tuple(LayerSpec(**layer, window=w, cache_group=g) for g, w in enumerate(windows)),
        requires=frozenset([Feature.CACHE_GROUPS] if any(windows) else []),
        states=(ConvSpec(channels=8, kernel_size=4),) * recurrent,
    )
    usual = {"max_model_len": 128 * KIB, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
    return WorkerConfig(
        **usual | settings,
        dtype="bfloat16",
        model=model,
        probe=None,
        capabilities=Capabilities(dtypes=("bfloat16",), block_size=block_size),
        max_logit_rows=256,
        cache_dir=Path(),
    )


def bytes_of(plan, budget):
    groups = zip(plan.group_blocks, budget.group_block_bytes, strict=True)
    in_groups = sum(blocks * each for blocks, each in groups)
    return plan.num_blocks * budget.block_bytes + in_groups + plan.num_slots * budget.slot_bytes


def refusal(budget, config, requested=None):
    with pytest.raises(ConfigError, match="too few for one request") as caught:
        plan_cache([budget], config, requested)
    return str(caught.value)


def named(flag, message):
    return (found := re.search(rf"{flag} (?:to )?(\d+)", message)) and int(found[1])


def needed(message):
    return int(re.search(r"which takes ([\d,]+)\.", message)[1].replace(",", ""))


def gemma_3_27b(free_bytes):
    """10 full layers and 52 with a window, each with 16 KV heads of 128 in 16 bits."""
    layer = 16 * (2 * 16 * 128 * 2)
    budget = CacheBudget(
        free_bytes=free_bytes, block_bytes=10 * layer, group_block_bytes=(52 * layer,)
    )
    return budget, make_config([None, 1024])


def test_gemma_3_27b_needs_12_gib_for_128k_tokens_and_not_62():
    budget, config = gemma_3_27b(0)
    least = needed(refusal(budget, config))
    assert least / GIB == pytest.approx(12, abs=0.1)

    one_group = CacheBudget(free_bytes=0, block_bytes=budget.block_bytes * 62 // 10)
    without_feature = replace(config, model=replace(config.model, requires=frozenset()))
    least = needed(refusal(one_group, without_feature))
    assert least / GIB == pytest.approx(62, abs=0.1)


def test_memory_past_one_long_request_goes_to_the_windows_of_many():
    budget, config = gemma_3_27b(18 * GIB)
    plan = plan_cache([budget], config, None)
    assert plan.group_blocks[0] * 16 > 18 * 1024
    assert 0 <= budget.free_bytes - bytes_of(plan, budget) < budget.block_bytes


def test_slots_take_a_share_and_no_more_than_can_be_used():
    """As Qwen3.5-9B on an 80 GB card."""
    budget = CacheBudget(free_bytes=50 * GIB, block_bytes=16 * 32 * KIB, slot_bytes=50 * MIB)
    plan = plan_cache([budget], make_config([None], True), None)
    assert plan.num_slots > 256 and plan.num_blocks * 16 > 1_000_000
    few = make_config([None], True, max_num_seqs=4)
    assert 3 * 4 < plan_cache([budget], few, None).num_slots < 64
    assert plan_cache([budget], few, None, prefix_caching=False).num_slots == 1 + 4


def test_the_plan_fits_every_rank():
    budget, config = gemma_3_27b(20 * GIB)
    larger = replace(budget, free_bytes=30 * GIB, group_block_bytes=(8 * MIB,))
    plan = plan_cache([budget, larger], config, None)
    assert 19 * GIB < bytes_of(plan, larger) <= 20 * GIB


def test_one_group_takes_all_that_is_given_or_can_be_used():
    budget = CacheBudget(free_bytes=GIB, block_bytes=KIB)
    config = make_config([None], max_model_len=100, max_num_seqs=2)
    assert plan_cache([budget], config, None) == CachePlan(num_blocks=1 + 2 * 7)
    assert plan_cache([budget], config, 50 * KIB) == CachePlan(num_blocks=50)


def test_a_worker_that_ignores_the_groups_is_named():
    budget, config = gemma_3_27b(80 * GIB)
    with pytest.raises(EngineError, match=r"2 cache groups.*group_block_bytes"):
        plan_cache([replace(budget, group_block_bytes=())], config, None)


def test_a_cache_larger_than_the_memory_is_never_advised():
    """Llama 3.1 8B needs 16 GiB for 128k tokens."""
    config = make_config([None])
    budget = CacheBudget(free_bytes=GIB, block_bytes=2 * MIB)
    for requested in (None, GIB // 2):
        assert "--kv-cache-memory-bytes" not in refusal(budget, config, requested)
    assert "drop --kv-cache-memory-bytes" in refusal(budget, config, KIB).lower()
    assert "--" not in refusal(replace(budget, free_bytes=0), config)
    ample = replace(budget, free_bytes=20 * GIB)
    size = named("--kv-cache-memory-bytes", refusal(ample, config, GIB))
    assert bytes_of(plan_cache([ample], config, size), ample) == size < ample.free_bytes


def test_each_remedy_works_and_the_hosts_estimate_is_enough():
    rng, shortened = random.Random(0), 0
    for _ in range(300):
        windows = [None] * rng.randint(0, 1) + rng.sample([1, 100, 128, 4096], rng.randint(0, 2))
        config = make_config(
            windows or [None],
            recurrent=rng.random() < 0.5,
            block_size=rng.choice([1, 16, 128]),
            max_model_len=rng.randint(1, 20_000),
            max_num_seqs=rng.choice([1, 256]),
            max_num_batched_tokens=rng.choice([1, 50, 2048]),
        )
        sizes = [rng.randint(KIB, MIB) for _ in config.model.layers]
        budget = CacheBudget(
            free_bytes=0,
            block_bytes=sizes[0],
            group_block_bytes=tuple(sizes[1:]),
            slot_bytes=rng.randint(1, 150 * MIB) * len(config.model.states),
        )
        least = needed(refusal(budget, config))
        assert least <= min_cache_bytes(config, sizes, budget.slot_bytes)
        assert bytes_of(plan_cache([budget], config, least), budget) == least

        ample = replace(budget, free_bytes=rng.randint(least, 9 * least))
        assert least <= bytes_of(plan_cache([ample], config, None), ample) <= ample.free_bytes
        tight = replace(budget, free_bytes=rng.randrange(least))
        if length := named("--max-model-len", refusal(tight, config)):
            plan_cache([tight], replace(config, max_model_len=length), None)
            refusal(tight, replace(config, max_model_len=length + 1))
            shortened += 1
    assert shortened
