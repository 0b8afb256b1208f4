"""Checks of the memory that a worker holds, and of what its platform says that it will."""

from typing import Any

import numpy as np

from engine.contract import Feature, MemoryEstimate, SupportsMemoryEstimate
from engine_conformance._core import plain_estimate
from engine_conformance._running._assertions import Skipped, failure_note, require
from engine_conformance._running._cases import _features as feature_cases
from engine_conformance._running._cases._synthetic import SyntheticModel, attention_case
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._memory import held_bytes
from engine_conformance._validation import mistyped

_SLACK = 1.05
_ROUNDS, _STEPS = 3, 40


checks = CheckList()


@checks.add(
    "memory.cache-size",
    "`allocate` takes no more bytes than `load` declared for blocks and slots",
    suspect="attention.block_bytes",
    fix="Count all that `allocate` makes: keys and values in their dtype, scales and padding.",
)
def cache_size(harness: Harness) -> None:
    unseen = []
    for model, settings in _variants(harness):
        driver, budget = harness.load(model, **settings)
        # So large that what warm-up keeps beside it is small.
        sizes = (budget.block_bytes, *budget.group_block_bytes, budget.slot_bytes)
        share = min(budget.free_bytes, 1 << 27) // len(sizes)
        counts = [max(driver.num_blocks, share // size) if size else 0 for size in sizes]
        driver.num_blocks, driver.group_blocks, driver.num_slots = (
            counts[0],
            (*counts[1:-1],),
            counts[-1],
        )
        before = held_bytes(harness, driver)
        driver.allocate()
        taken, declared = held_bytes(harness, driver) - before, int(np.dot(sizes, counts))
        with failure_note(f"That is with {settings or 'the default settings'}, and {budget}."):
            require(
                taken <= _SLACK * declared + (1 << 22),
                f"`allocate` takes the {declared:,} bytes that `load` declared for this cache",
                f"{taken:,} bytes, which is {taken / declared:.2f} times as many",
            )
        if taken < 0.9 * declared:
            unseen.append(max(0, taken) / declared)
    harness.close()
    if unseen:
        raise Skipped(f"the kit finds only {min(unseen):.0%} of the cache in the worker's arrays")


@checks.add(
    "memory.estimate",
    "the platform's estimate of a block and a slot is not above what `load` declares",
    suspect="platform.refine_memory_estimate",
    fix="Count as the worker does. Core refuses a model by this estimate.",
)
def estimate(harness: Harness) -> None:
    """Core refuses models by it, so it must not be above what the worker then declares."""
    platform = harness.under_test.platform
    if not isinstance(platform, SupportsMemoryEstimate):
        raise Skipped("the platform does not have SupportsMemoryEstimate")
    for model, settings in _variants(harness):
        driver, budget = harness.load(model, **settings)
        plain = plain_estimate(driver.config, (), platform.accelerator, None)
        found = platform.refine_memory_estimate(driver.config, plain)
        faults = list(mistyped(found, MemoryEstimate, "the estimate"))
        require(not faults, "a MemoryEstimate", "\n".join(faults))
        require(len(found.block_bytes) == len(model.spec.layers), "bytes for each layer", found)
        for name, estimated, declared in (
            ("block", sum(found.block_bytes), budget.block_bytes + sum(budget.group_block_bytes)),
            ("slot", found.slot_bytes, budget.slot_bytes),
        ):
            require(
                estimated <= declared,
                f"at most the {declared:,} bytes a {name} that `load` declares",
                f"{estimated:,}, with {settings or 'the default settings'}",
            )


@checks.add(
    "memory.leak",
    "the worker's arrays do not grow from step to step",
    suspect="attention.attend",
    fix="Keep nothing of a step but the cache and the last logits.",
)
def no_leak(harness: Harness) -> None:
    """Equal steps, until any pool or ring of buffers is full."""
    driver, budget = harness.load(harness.plain_model())
    before = held_bytes(harness, driver)
    driver.allocate()
    held = []
    for _ in range(_ROUNDS):
        for _ in range(_STEPS // 2):
            driver.free_blocks()
            driver.generate([driver.new_seq(3)], decodes=1)
        held.append(held_bytes(harness, driver))
    growth = int(np.diff(held).min())
    require(
        growth <= 0,
        "the worker holds no more memory after more steps",
        f"a leak: its arrays grow by {growth / _STEPS:,.0f} bytes a step",
    )
    if held[-1] - before < 0.9 * budget.block_bytes * driver.num_blocks:
        raise Skipped("the kit does not find the cache in the worker's arrays, and so no leak")


def _variants(harness: Harness) -> list[tuple[SyntheticModel, dict[str, Any]]]:
    """Each kind of cache, each dtype and each KV cache dtype."""
    shapes, capabilities = harness.shapes, harness.under_test.capabilities()
    layers = [
        attention_case("6 heads on 2 KV heads", shapes.layer(6, 2)),
        attention_case("a window", shapes.layer(2, 2, window=7)),
        attention_case("a second window", shapes.layer(2, 2, window=7)),
    ]
    if Feature.CACHE_GROUPS in capabilities.features:
        layers = [feature_cases.in_group(case, min(i, 1)) for i, case in enumerate(layers)]
    others = [*feature_cases.LATENT[1:], *feature_cases.convs(shapes)[:1], feature_cases.SCANS[2]]
    plain = harness.plain_model()
    variants: list[tuple[SyntheticModel, dict[str, Any]]] = [
        (harness.models([*layers, *plain.named, *others])[0], {})
    ]
    variants += [(plain, {"dtype": dtype}) for dtype in capabilities.dtypes[1:]]
    variants += [(plain, {"kv_cache_dtype": dtype}) for dtype in capabilities.kv_cache_dtypes]
    return variants
