"""Checks of the optional ops, kinds of attention, recurrent layers and packed weights."""

from engine.contract import SCRATCH_BLOCK, Feature
from engine_conformance._running._assertions import Skipped, require
from engine_conformance._running._cases import _features as feature_cases
from engine_conformance._running._cases._packed import packed_cases
from engine_conformance._running._cases._primitives import PRIMITIVES
from engine_conformance._running._cases._synthetic import NAN_TOKEN, Case, attention_case
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._batches import Seq, steps
from engine_conformance._running._fixtures._comparison import TOLERANCE
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._scenarios import (
    fill_scratch_with_nan,
    fork,
    prefill_and_decode,
)

_RECURRENT_FIX = (
    "Compute what `Recur.{}` describes. Begin with zeros where `past_lens` is 0, else with "
    "`read_slots`, and write only to `write_slots`."
)

checks = CheckList()


@checks.add_feature(
    Feature.PRIMITIVES,
    "each primitive, on rows and heads, with each kind of operand and extreme values",
    suspect="ops.binary",
    fix="Compute what `PrimitiveOps` describes for the named case.",
)
def primitives(harness: Harness) -> None:
    harness.run_cases(prefill_and_decode, PRIMITIVES)


@checks.add_feature(
    Feature.ROUTED_EXPERTS,
    "up to 512 experts, with biases, unused ones that overflow, and a token that is NaN",
    suspect="ops.dispatch",
    fix="Compute what `RoutedExpertOps` describes.",
)
def routed_experts(harness: Harness) -> None:
    harness.run_cases(_with_nan_token, feature_cases.EXPERTS)


@checks.add_feature(
    Feature.LATENT_ATTENTION,
    "keys of 576 channels whose first 512 are the values, and `head_linear`",
    suspect="attention.attend",
    fix="Take values from the first `latent_size` channels of the keys, and follow `LatentOps`.",
)
def latent_attention(harness: Harness) -> None:
    harness.run_cases(
        _long_and_ragged,
        feature_cases.LATENT[:1],
        feature_cases.LATENT[1:],
        **harness.long_limits(),
    )


@checks.add_feature(
    Feature.ATTENTION_SINKS,
    "sinks from -100 to 100, also with a window and with capped scores",
    suspect="attention.attend_with_sinks",
    fix="Add each head's sink to its softmax once, neither scaled nor capped.",
)
def attention_sinks(harness: Harness) -> None:
    first, *others = feature_cases.sinks(harness.shapes)
    harness.run_cases(_long_and_ragged, [first], others, **harness.long_limits())


@checks.add_feature(
    Feature.CACHE_GROUPS,
    "each group has its own blocks, and NaN in a freed window reaches no result",
    suspect="attention.attend",
    fix="Give a layer its group's table, and read no block before its window: 0 times NaN is NaN.",
)
def cache_groups(harness: Harness) -> None:
    wide = harness.under_test.capabilities().block_size + 3

    def in_group(name: str, group: int, window: int | None, sinks: bool = False) -> Case:
        layer = harness.shapes.layer(2, 1, window=window, sinks=sinks)
        return feature_cases.in_group(attention_case(name, layer), group)

    layers = [
        in_group("the full context", 0, None),
        in_group("a window across blocks", 1, wide),
        in_group("a window of 2", 2, 2),
        in_group("a second layer in group 1", 1, wide),
    ]
    with_sinks = in_group("sinks in group 1", 1, wide, sinks=True)
    harness.run_cases(_long_and_ragged, layers, [with_sinks], **harness.long_limits())
    harness.run_cases(_long_and_ragged, [in_group("a window in group 0", 0, 5)])


@checks.add_feature(
    Feature.ROPE_POSITIONS,
    "rope positions past 65,535 reach the model, and change nothing else",
    suspect="worker.forward",
    fix="Pass `Batch.rope_positions` on, or the positions where it is None.",
)
def rope_positions(harness: Harness) -> None:
    harness.run_cases(_shifted, feature_cases.rope_positions(harness.shapes))


@checks.add_feature(
    Feature.CAUSAL_CONV,
    "convolutions in chunks, from stale, shared and moved slots",
    suspect="worker.forward",
    fix=_RECURRENT_FIX.format("causal_conv"),
)
def causal_conv(harness: Harness) -> None:
    harness.run_cases(_through_slots, feature_cases.convs(harness.shapes), **harness.long_limits())


@checks.add_feature(
    Feature.GATED_DELTA_RULE,
    "the delta rule likewise, with slow and sudden decay",
    suspect="worker.forward",
    fix=_RECURRENT_FIX.format("gated_delta_rule"),
)
def gated_delta_rule(harness: Harness) -> None:
    harness.run_cases(
        _through_slots,
        feature_cases.DELTA_RULES[:2],
        feature_cases.DELTA_RULES[2:],
        **harness.long_limits(),
    )


@checks.add_feature(
    Feature.SELECTIVE_SCAN,
    "the selective scan likewise, with small and large steps",
    suspect="worker.forward",
    fix=_RECURRENT_FIX.format("selective_scan"),
)
def selective_scan(harness: Harness) -> None:
    harness.run_cases(
        _through_slots,
        feature_cases.SCANS[:2],
        feature_cases.SCANS[2:],
        **harness.long_limits(),
    )


@checks.add(
    "feature.packed",
    "each declared format is read packed, and is right in products, embeddings and experts",
    suspect="ops.matrix",
    fix="Decode `Weight.packed` as `PackedValues` describes, or narrow `Capabilities.packed`.",
)
def packed(harness: Harness) -> None:
    supports, read = harness.under_test.capabilities().packed, set[str]()
    if not supports:
        raise Skipped("the platform declares no packed formats")
    products, others = packed_cases(harness.shapes, supports, read.add)
    if not products:
        raise Skipped("the declared packed formats cover none that the kit has")
    # A packed product may round its activations to 8 bits.
    harness.run_cases(prefill_and_decode, products, others, min_tolerance=TOLERANCE["bfloat16"])
    unread = ", ".join(case.name for case in products if case.name not in read)
    require(not unread, "`Weight.packed` is read in each declared format", f"it is not in {unread}")


def _with_nan_token(driver: WorkerDriver) -> list[Seq]:
    seqs = prefill_and_decode(driver)
    driver.free_blocks()
    nan_seq = driver.new_seq(9)
    nan_seq.tokens[0] = NAN_TOKEN
    for (chunk,) in steps(driver.config, {nan_seq: 9}):
        driver.step([chunk._replace(rows=max(1, min(chunk.rows, chunk.length - 1)))])
    nan_seq.logits.pop(0, None)
    return [*seqs, nan_seq]


def _long_and_ragged(driver: WorkerDriver) -> list[Seq]:
    """Chunks and decodes up to the full context, with NaN in block tails and the scratch block."""
    size, longest = driver.block_size, driver.config.max_model_len
    long, short = driver.new_seq(longest), driver.new_seq(min(size + 9, longest))
    tokens = [NAN_TOKEN] * len(short.blocks) * size
    driver.run_ignoring_logits(
        {Seq(tokens, short.blocks, group_blocks=short.group_blocks): len(tokens)}
    )
    driver.run({long: size - 1, short: 1})
    # In the cache groups, the first block has just left a window after the first and last of these.
    for end in sorted({size + 1, min(2 * size + 1, longest - 3), min(2 * size + 2, longest - 3)}):
        driver.run({long: end})
    fill_scratch_with_nan(driver)
    driver.run({short: len(short.tokens) - 2, long: longest - 2})
    fill_scratch_with_nan(driver)
    driver.generate([long, short], decodes=1)
    return [long, short]


def _shifted(driver: WorkerDriver) -> list[Seq]:
    """Batches with rope positions for one sequence of two, for each alone, and with none."""
    plain, shifted = driver.new_seq(12), driver.new_seq(driver.block_size + 6)
    shifted.rope_offset = feature_cases.ROPE_OFFSET
    for ends in ({plain: 3}, {shifted: 4}, {plain: 4}):
        driver.run(ends)
    driver.run({plain: 9, shifted: driver.block_size + 4})
    driver.generate([shifted, plain], decodes=1)
    return [plain, shifted]


def _through_slots(driver: WorkerDriver) -> list[Seq]:
    """What the scheduler does with recurrent state, in slots that all begin as NaN."""
    driver.run_ignoring_logits(
        {Seq([NAN_TOKEN] * 2, [SCRATCH_BLOCK], slot=n): 2 for n in range(driver.num_slots)}
    )
    size, longest = driver.block_size, driver.config.max_model_len
    long, idle, late = driver.new_seq(longest), driver.new_seq(9), driver.new_seq(4)
    # Chunks shorter than a convolution, and a first chunk that reads one slot and writes another.
    idle.slot, idle.next_slot = 0, idle.slot
    for ends in ({long: 1, idle: 2}, {idle: 4, long: 3}, {long: size, idle: 7}):
        driver.run(ends)
    # The long sequence's slot becomes a snapshot. Three read it at once, and a fourth later.
    forks = [fork(driver, long, length) for length in (2, 7, 5)]
    long.next_slot = driver.take_slot()
    driver.run({forks[0]: size + 1, long: size + 1, forks[1]: size + 5})
    driver.run({long: longest - 2, forks[2]: size + 3})
    # A prompt of one token, among decodes.
    driver.run({forks[0]: size + 2, late: 1, forks[1]: size + 6})
    # Alone, so that a bucket pads it.
    driver.run({late: 2})
    driver.generate([late, long, idle, forks[2]], decodes=1)
    return [long, idle, late, *forks]
