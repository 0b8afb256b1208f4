"""Checks of the features that contract 1.1 added."""

from collections.abc import Callable, Sequence
from typing import Any

from engine.contract import SCRATCH_BLOCK, Feature
from engine_conformance._running import _feature_parts as parts
from engine_conformance._running._batches import Text, steps
from engine_conformance._running._bench import Bench
from engine_conformance._running._judging import TOLERANCE, exercise, judge
from engine_conformance._running._packed_parts import packed_parts
from engine_conformance._running._primitive_parts import PRIMITIVES
from engine_conformance._running._rig import Rig
from engine_conformance._running._synthetic import POISON, Part, attention_part
from engine_conformance._running._verdicts import Skipped, require

Scenario = Callable[[Rig], list[Text]]


def primitives(bench: Bench) -> None:
    bench.need(Feature.PRIMITIVES)
    run_parts(bench, exercise, PRIMITIVES)


def routed_experts(bench: Bench) -> None:
    bench.need(Feature.ROUTED_EXPERTS)
    run_parts(bench, _beside_a_nan, parts.EXPERTS)


def latent_attention(bench: Bench) -> None:
    bench.need(Feature.LATENT_ATTENTION)
    run_parts(bench, _long_and_ragged, parts.LATENT[:1], parts.LATENT[1:], **bench.long_limits())


def attention_sinks(bench: Bench) -> None:
    bench.need(Feature.ATTENTION_SINKS)
    first, *others = parts.sinks(bench.shapes)
    run_parts(bench, _long_and_ragged, [first], others, **bench.long_limits())


def cache_groups(bench: Bench) -> None:
    bench.need(Feature.CACHE_GROUPS)
    wide = bench.subject.capabilities().block_size + 3

    def in_group(name: str, group: int, window: int | None, sinks: bool = False) -> Part:
        layer = bench.shapes.layer(2, 1, window=window, sinks=sinks)
        return parts.in_group(attention_part(name, layer), group)

    layers = [
        in_group("the full context", 0, None),
        in_group("a window across blocks", 1, wide),
        in_group("a window of 2", 2, 2),
        in_group("a second layer in group 1", 1, wide),
    ]
    with_sinks = in_group("sinks in group 1", 1, wide, sinks=True)
    run_parts(bench, _long_and_ragged, layers, [with_sinks], **bench.long_limits())
    run_parts(bench, _long_and_ragged, [in_group("a window in group 0", 0, 5)])


def rope_positions(bench: Bench) -> None:
    bench.need(Feature.ROPE_POSITIONS)
    run_parts(bench, _shifted, parts.rope_positions(bench.shapes))


def causal_conv(bench: Bench) -> None:
    bench.need(Feature.CAUSAL_CONV)
    run_parts(bench, _through_slots, parts.convs(bench.shapes), **bench.long_limits())


def gated_delta_rule(bench: Bench) -> None:
    bench.need(Feature.GATED_DELTA_RULE)
    run_parts(
        bench, _through_slots, parts.DELTA_RULES[:2], parts.DELTA_RULES[2:], **bench.long_limits()
    )


def selective_scan(bench: Bench) -> None:
    bench.need(Feature.SELECTIVE_SCAN)
    run_parts(bench, _through_slots, parts.SCANS[:2], parts.SCANS[2:], **bench.long_limits())


def packed(bench: Bench) -> None:
    supports, read = bench.subject.capabilities().packed, set[str]()
    if not supports:
        raise Skipped("the platform declares no packed formats")
    products, others = packed_parts(bench.shapes, supports, read.add)
    if not products:
        raise Skipped("the declared packed formats cover none that the kit has")
    # A packed product may round its activations to 8 bits.
    run_parts(bench, exercise, products, others, least_tolerance=TOLERANCE["bfloat16"])
    unread = ", ".join(part.name for part in products if part.name not in read)
    require(not unread, "`Weight.packed` is read in each declared format", f"it is not in {unread}")


def run_parts(
    bench: Bench,
    scenario: Scenario,
    needed: Sequence[Part],
    optional: Sequence[Part] = (),
    least_tolerance: float = 0,
    **settings: Any,
) -> None:
    """An optional part has an unusual shape or another feature, and is left out if refused."""
    for model in bench.models([*needed, *optional], **settings):
        rig = bench.rig(model, **settings)
        judge(rig, scenario(rig), least_tolerance=least_tolerance)
        rig.require_warm()
    if refused := bench.refusals(needed, **settings):
        raise Skipped(f"the platform refuses: {refused}")


def _beside_a_nan(rig: Rig) -> list[Text]:
    texts = exercise(rig)
    rig.free_blocks()
    spoiled = rig.text(9)
    spoiled.tokens[0] = POISON
    for (chunk,) in steps(rig.config, {spoiled: 9}):
        rig.step([chunk._replace(rows=max(1, min(chunk.rows, chunk.length - 1)))])
    spoiled.logits.pop(0, None)
    return [*texts, spoiled]


def _long_and_ragged(rig: Rig) -> list[Text]:
    """Chunks and decodes up to the full context, with NaN in block tails and the scratch block."""
    size, longest = rig.block_size, rig.config.max_model_len
    long, short = rig.text(longest), rig.text(min(size + 9, longest))
    tokens = [POISON] * len(short.blocks) * size
    rig.run_unread({Text(tokens, short.blocks, group_blocks=short.group_blocks): len(tokens)})
    rig.run({long: size - 1, short: 1})
    # In the cache groups, the first block has just left a window after the first and last of these.
    for end in sorted({size + 1, min(2 * size + 1, longest - 3), min(2 * size + 2, longest - 3)}):
        rig.run({long: end})
    poison_scratch(rig)
    rig.run({short: len(short.tokens) - 2, long: longest - 2})
    poison_scratch(rig)
    rig.generate([long, short], decodes=1)
    return [long, short]


def poison_scratch(rig: Rig) -> None:
    config = rig.config
    # A full bucket has no padding, which would overwrite the NaN.
    length = max([rig.block_size, *(bucket.query_len for bucket in config.capabilities.buckets)])
    length = min(length, config.max_model_len, config.max_num_batched_tokens)
    table = [SCRATCH_BLOCK] * -(-length // rig.block_size)
    text = Text([POISON] * length, table, group_blocks=[table] * len(rig.group_blocks))
    rig.run_unread({text: length})


def _shifted(rig: Rig) -> list[Text]:
    """Batches with rope positions for one text of two, for each alone, and with none."""
    plain, shifted = rig.text(12), rig.text(rig.block_size + 6)
    shifted.rope_offset = parts.ROPE_OFFSET
    for ends in ({plain: 3}, {shifted: 4}, {plain: 4}):
        rig.run(ends)
    rig.run({plain: 9, shifted: rig.block_size + 4})
    rig.generate([shifted, plain], decodes=1)
    return [plain, shifted]


def _through_slots(rig: Rig) -> list[Text]:
    """What the scheduler does with recurrent state, in slots that all begin as NaN."""
    rig.run_unread({Text([POISON] * 2, [SCRATCH_BLOCK], slot=n): 2 for n in range(rig.num_slots)})
    size, longest = rig.block_size, rig.config.max_model_len
    long, idle, late = rig.text(longest), rig.text(9), rig.text(4)
    # Chunks shorter than a convolution, and a first chunk that reads one slot and writes another.
    idle.slot, idle.next_slot = 0, idle.slot
    for ends in ({long: 1, idle: 2}, {idle: 4, long: 3}, {long: size, idle: 7}):
        rig.run(ends)
    # The long text's slot becomes a snapshot. Three read it at once, and a fourth later.
    forks = [fork(rig, long, length) for length in (2, 7, 5)]
    long.next_slot = rig.take_slot()
    rig.run({forks[0]: size + 1, long: size + 1, forks[1]: size + 5})
    rig.run({long: longest - 2, forks[2]: size + 3})
    # A prompt of one token, among decodes.
    rig.run({forks[0]: size + 2, late: 1, forks[1]: size + 6})
    # Alone, so that a bucket pads it.
    rig.run({late: 2})
    rig.generate([late, long, idle, forks[2]], decodes=1)
    return [long, idle, late, *forks]


def fork(rig: Rig, parent: Text, length: int) -> Text:
    """It shares all that its parent has so far, which ends at a block's end."""
    text = rig.text(length)
    text.tokens[:0] = parent.tokens[: parent.done]
    for own, shared in zip(text.tables, parent.tables, strict=True):
        own[:0] = shared[: parent.done // rig.block_size]
    text.done, text.slot, text.next_slot = parent.done, parent.slot, text.slot
    return text
