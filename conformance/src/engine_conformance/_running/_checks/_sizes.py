"""Checks that make one size large at a time: past 8-bit, 16-bit and half-precision types.

Each takes growing sizes in turn, so that a finding says where the results go wrong.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engine.contract import Feature
from engine_conformance._running._assertions import Skipped, failure_note
from engine_conformance._running._cases import _sizes as size_cases
from engine_conformance._running._cases._features import convs, in_group, positions_case
from engine_conformance._running._cases._ops import cases_of
from engine_conformance._running._cases._synthetic import (
    INPUT_VOCAB,
    NAN_TOKEN,
    Case,
    attention_case,
)
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._batches import Seq
from engine_conformance._running._fixtures._comparison import assert_correct
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness

SIZE_FIX = (
    "Look for a type, a tile or a buffer that is too small for this size. "
    "If the device cannot take it, raise Unsupported in `capabilities`."
)
_CONTEXTS = (300, 2100, 33_000, 131_072)
_LONG_SUM_TOLERANCE = 5e-3
"""Even float32 loses that much as it adds up 100,000 terms one by one."""
_SIMULATION_SECONDS = 12
"""A simulation skips a size that would take longer, judging by the one before."""
_HOST_BLOCKS = 66_000
_MIN_LAYERS = 4
"""On a device, the one layer gets its share of the memory in a model with so few."""


checks = CheckList()


@checks.add(
    "size.sequences",
    "up to 1,024 sequences, rows and slots in a step",
    suspect="attention.attend",
    fix=SIZE_FIX,
)
def sequences(harness: Harness) -> None:
    sizes = 20, 300, 1024
    limits = harness.under_test.limits(max_num_seqs=sizes[-1], max_num_batched_tokens=2 * sizes[-1])
    model = harness.models([_attention(harness), *convs(harness.shapes)[:1]], **limits)[0]
    driver, _ = harness.load(model, **limits)
    per_request = -(-driver.config.max_model_len // driver.block_size)
    driver.num_blocks = 1 + limits["max_num_seqs"] + per_request
    driver.num_slots = 1 + limits["max_num_seqs"] if driver.num_slots else 0
    driver.allocate()

    def run(count: int) -> None:
        seqs = [driver.new_seq(2 + (index % 7 == 0)) for index in range(count)]
        driver.generate(seqs, decodes=1)
        assert_correct(driver, seqs)

    _sweep(harness, driver, "max_num_seqs", sizes, "sequences in a step", run)


@checks.add(
    "size.step-tokens",
    "up to 8,192 tokens in a step, 2,100 of them from one prompt",
    suspect="attention.attend",
    fix=SIZE_FIX,
)
def step_tokens(harness: Harness) -> None:
    sizes, longest = (300, 2100, 8192), 2100
    limits = harness.under_test.limits(
        max_model_len=longest, max_num_seqs=4, max_num_batched_tokens=sizes[-1]
    )
    checks = [f"ops.{op}" for op in ("embedding", "linear", "add-rms-norm", "rope")]
    checks += ["feature.experts", "ops.gated-activation"]
    own = [*(cases_of(harness.shapes, check)[0] for check in checks), convs(harness.shapes)[0]]
    driver = harness.start(harness.models(own, **limits)[0], **limits)
    longest = min(longest, limits["max_model_len"])

    def run(tokens: int) -> None:
        lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)]
        seqs = [driver.new_seq(length) for length in lengths[: limits["max_num_seqs"]]]
        driver.generate(seqs, decodes=0)
        assert_correct(driver, seqs)

    _sweep(harness, driver, "max_num_batched_tokens", sizes, "tokens in a step", run)


@checks.add(
    "size.context", "positions and contexts up to 131,072", suspect="attention.attend", fix=SIZE_FIX
)
def context(harness: Harness) -> None:
    attention = size_cases.needle_case("attention", harness.shapes.layer(2, 1))
    _long_contexts(harness, [attention, positions_case(harness.shapes, _CONTEXTS[-1])])


@checks.add(
    "size.window",
    "windows of 261 and 66,001 tokens, in such contexts",
    suspect="attention.attend",
    fix=SIZE_FIX,
)
def windows(harness: Harness) -> None:
    layers = [harness.shapes.layer(2, 1, window=window) for window in (261, 66_001)]
    own = [size_cases.needle_case(f"a window of {layer.window}", layer) for layer in layers]
    if Feature.CACHE_GROUPS in harness.under_test.capabilities().features:
        own = [in_group(case, group) for group, case in enumerate(own)]
    _long_contexts(harness, own)


@checks.add(
    "size.block-numbers",
    "66,000 blocks, or a quarter of a device's memory",
    suspect="attention.attend",
    fix=SIZE_FIX,
)
def block_numbers(harness: Harness) -> None:
    """Blocks whose numbers differ in one bit, and the last ones."""
    on_host = harness.under_test.simulate or not harness.under_test.platform.accelerator
    small = [attention_case("attention", harness.shapes.layer(2, 1, n)) for n in (32, 64) * on_host]
    case = harness.models([*small, _attention(harness)])[0].cases[0]
    driver, budget = harness.load(harness.model(case))
    capacity = budget.free_bytes // budget.block_bytes
    driver.num_blocks = count = min(capacity, _HOST_BLOCKS) if on_host else capacity // _MIN_LAYERS
    driver.allocate()
    numbers = [1, *(1 + (1 << bit) for bit in range(4, count.bit_length())), count - 2, count - 1]
    numbers = sorted({number for number in numbers if number < count})
    seqs = {number: driver.new_seq(4, [number]) for number in numbers}
    with failure_note(f"The cache has {count:,} blocks."):
        driver.generate(list(seqs.values()), decodes=1)
        # From the largest down: it is the one that spills over into a smaller one.
        for number, seq in reversed(seqs.items()):
            with failure_note(f"That sequence is in block {number:,}, beside others in {numbers}."):
                assert_correct(driver, [seq])


@checks.add(
    "size.heads", "up to 128 heads, and 71 on one KV head", suspect="attention.attend", fix=SIZE_FIX
)
def heads(harness: Harness) -> None:
    harness.run_cases(_short, size_cases.many_heads(harness.shapes))


@checks.add(
    "size.head-size",
    "heads of 96, 192, 256 and 512 channels",
    suspect="attention.attend",
    fix=SIZE_FIX,
)
def head_sizes(harness: Harness) -> None:
    harness.run_cases(_short, size_cases.large_heads(harness.shapes))


@checks.add(
    "size.width",
    "hidden sizes up to 18,432, and an MLP of 53,248",
    suspect="ops.rms_norm",
    fix=SIZE_FIX,
)
def widths(harness: Harness) -> None:
    harness.run_cases(_short, size_cases.wide_rows(harness.shapes))


@checks.add(
    "size.experts",
    "`experts` with 1 of 16, 8 of 128 and 10 of 512",
    suspect="ops.experts",
    fix=SIZE_FIX,
)
def experts(harness: Harness) -> None:
    harness.skip_unless_declared(Feature.EXPERTS)
    harness.run_cases(_short, size_cases.many_experts(harness.shapes))


def _attention(harness: Harness) -> Case:
    """With one KV head, which halves the cache, if the platform takes that."""
    choices = [attention_case("attention", harness.shapes.layer(2, n)) for n in (1, 2)]
    return harness.models(choices)[0].cases[0]


def _short(driver: WorkerDriver) -> list[Seq]:
    seqs = [driver.new_seq(9), driver.new_seq(3)]
    driver.generate(seqs, decodes=1)
    return seqs


def _long_contexts(harness: Harness, own: list[Case]) -> None:
    limits = harness.under_test.limits(max_model_len=_CONTEXTS[-1], max_num_seqs=1)
    model = harness.model(*own)
    if reason := harness.under_test.refusal(model.spec, **limits):
        raise Skipped(f"the platform refuses it: {reason}")
    driver, budget = harness.load(model, **limits)
    driver.num_blocks = 1 + -(-limits["max_model_len"] // driver.block_size)
    driver.group_blocks = (driver.num_blocks,) * len(driver.group_blocks)
    if driver.num_blocks * (budget.block_bytes + sum(budget.group_block_bytes)) > budget.free_bytes:
        raise Skipped(f"the KV cache cannot hold {limits['max_model_len']:,} tokens")
    driver.allocate()

    def run(length: int) -> None:
        seq = _with_long_past(driver, length)
        driver.generate([seq], decodes=1)
        assert_correct(driver, [seq], min_tolerance=_LONG_SUM_TOLERANCE)

    _sweep(harness, driver, "max_model_len", _CONTEXTS, "tokens of context", run)


def _with_long_past(driver: WorkerDriver, length: int) -> Seq:
    """All but its last tokens are cached. Blocks with equal tokens are one, to save time."""
    size, random = driver.block_size, np.random.default_rng(length)
    tokens = np.resize(random.integers(NAN_TOKEN + 1, size_cases.FIRST_NEEDLE, size), length)
    past = max(0, length - 5) // size * size
    # Just past each type's range, around the start of each window, and among the new tokens.
    needles = [1, *((1 << bits) + 1 for bits in (8, 11, 15, 16)), *range(length - 5, length)]
    for layer in driver.model.spec.layers:
        needles += range(length - (layer.window or 0) - 3, length - (layer.window or 0) + 1)
    needles = sorted({position for position in needles if 0 <= position < length})
    tokens[needles] = random.choice(
        range(size_cases.FIRST_NEEDLE, INPUT_VOCAB), len(needles), replace=False
    )
    distinct, table = np.unique(tokens[:past].reshape(-1, size), axis=0, return_inverse=True)
    writer, seq = driver.new_seq(distinct.size), driver.new_seq(length - past)
    writer.tokens = distinct.ravel().tolist()
    driver.run({writer: distinct.size})
    for own, written in zip(seq.tables, writer.tables, strict=True):
        own[:0] = np.take(written, table.ravel()).tolist()
    seq.tokens, seq.done = tokens.tolist(), past
    return seq


def _sweep(
    harness: Harness,
    driver: WorkerDriver,
    limit: str,
    sizes: Sequence[int],
    unit: str,
    run: Callable[[int], Any],
) -> None:
    """Runs each size, as far as that limit of the worker's `Config` allows."""
    most, right, seconds = getattr(driver.config, limit), 0, 0.0
    # With static shapes, warm-up has already run the largest step.
    timed = harness.under_test.simulate and not driver.config.capabilities.static_shapes
    for size in sorted({min(size, most) for size in sizes}):
        if timed and right and seconds * size / right > _SIMULATION_SECONDS:
            raise Skipped(
                f"right with {right:,} {unit}; {size:,} would take the simulation too long, "
                "so run the device tier"
            )
        began = time.thread_time()
        driver.free_blocks()
        with failure_note(
            f"That is with {size:,} {unit}." + f" With {right:,} it is right." * bool(right)
        ):
            run(size)
        right, seconds = size, time.thread_time() - began
    if most < sizes[-1]:
        reason = harness.under_test.refusal(harness.shapes.model, **{limit: sizes[-1]})
        raise Skipped(f"right with {most:,} {unit}; the platform refuses {sizes[-1]:,}: {reason}")
