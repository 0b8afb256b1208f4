"""Checks that make one size large at a time: past 8-bit, 16-bit and half-precision types.

Each takes growing sizes in turn, so that a finding says where the results go wrong.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engine.contract import Feature
from engine_conformance._running import _size_parts as parts
from engine_conformance._running._batches import Text
from engine_conformance._running._bench import Bench
from engine_conformance._running._check_features import run_parts
from engine_conformance._running._feature_parts import convs, in_group, positions_part
from engine_conformance._running._judging import judge
from engine_conformance._running._parts import parts_of
from engine_conformance._running._rig import Rig
from engine_conformance._running._synthetic import POISON, TOKENS, Part, attention_part
from engine_conformance._running._verdicts import Skipped, noting

_CONTEXTS = (300, 2100, 33_000, 131_072)
_LONG_SUM_TOLERANCE = 5e-3
"""Even float32 loses that much as it adds up 100,000 terms one by one."""
_SIMULATION_SECONDS = 12
"""A simulation skips a size that would take longer, judging by the one before."""
_HOST_BLOCKS = 66_000
_LEAST_LAYERS = 4
"""On a device, the one layer gets its share of the memory in a model with so few."""


def heads(bench: Bench) -> None:
    run_parts(bench, _short, parts.many_heads(bench.shapes))


def head_sizes(bench: Bench) -> None:
    run_parts(bench, _short, parts.large_heads(bench.shapes))


def widths(bench: Bench) -> None:
    run_parts(bench, _short, parts.wide_rows(bench.shapes))


def experts(bench: Bench) -> None:
    bench.need(Feature.EXPERTS)
    run_parts(bench, _short, parts.many_experts(bench.shapes))


def sequences(bench: Bench) -> None:
    sizes = 20, 300, 1024
    limits = bench.subject.limits(max_num_seqs=sizes[-1], max_num_batched_tokens=2 * sizes[-1])
    model = bench.models([_attention(bench), *convs(bench.shapes)[:1]], **limits)[0]
    rig, _ = bench.loaded(model, **limits)
    per_request = -(-rig.config.max_model_len // rig.block_size)
    rig.num_blocks = 1 + limits["max_num_seqs"] + per_request
    rig.num_slots = 1 + limits["max_num_seqs"] if rig.num_slots else 0
    rig.allocate()

    def run(count: int) -> None:
        texts = [rig.text(2 + (index % 7 == 0)) for index in range(count)]
        rig.generate(texts, decodes=1)
        judge(rig, texts)

    _climb(bench, rig, "max_num_seqs", sizes, "sequences in a step", run)


def step_tokens(bench: Bench) -> None:
    sizes, longest = (300, 2100, 8192), 2100
    limits = bench.subject.limits(
        max_model_len=longest, max_num_seqs=4, max_num_batched_tokens=sizes[-1]
    )
    checks = [f"ops.{op}" for op in ("embedding", "linear", "add-rms-norm", "rope")]
    checks += ["feature.experts", "ops.gated-activation"]
    own = [*(parts_of(bench.shapes, check)[0] for check in checks), convs(bench.shapes)[0]]
    rig = bench.rig(bench.models(own, **limits)[0], **limits)
    longest = min(longest, limits["max_model_len"])

    def run(tokens: int) -> None:
        lengths = [min(longest, tokens - start) for start in range(0, tokens, longest)]
        texts = [rig.text(length) for length in lengths[: limits["max_num_seqs"]]]
        rig.generate(texts, decodes=0)
        judge(rig, texts)

    _climb(bench, rig, "max_num_batched_tokens", sizes, "tokens in a step", run)


def context(bench: Bench) -> None:
    attention = parts.needle_part("attention", bench.shapes.layer(2, 1))
    _long_contexts(bench, [attention, positions_part(bench.shapes, _CONTEXTS[-1])])


def windows(bench: Bench) -> None:
    layers = [bench.shapes.layer(2, 1, window=window) for window in (261, 66_001)]
    own = [parts.needle_part(f"a window of {layer.window}", layer) for layer in layers]
    if Feature.CACHE_GROUPS in bench.subject.capabilities().features:
        own = [in_group(part, group) for group, part in enumerate(own)]
    _long_contexts(bench, own)


def block_numbers(bench: Bench) -> None:
    """Blocks whose numbers differ in one bit, and the last ones."""
    on_host = bench.subject.simulate or not bench.subject.platform.accelerator
    small = [attention_part("attention", bench.shapes.layer(2, 1, n)) for n in (32, 64) * on_host]
    part = bench.models([*small, _attention(bench)])[0].parts[0]
    rig, budget = bench.loaded(bench.model(part))
    room = budget.free_bytes // budget.block_bytes
    rig.num_blocks = count = min(room, _HOST_BLOCKS) if on_host else room // _LEAST_LAYERS
    rig.allocate()
    numbers = [1, *(1 + (1 << bit) for bit in range(4, count.bit_length())), count - 2, count - 1]
    numbers = sorted({number for number in numbers if number < count})
    texts = {number: rig.text(4, [number]) for number in numbers}
    with noting(f"The cache has {count:,} blocks."):
        rig.generate(list(texts.values()), decodes=1)
        # From the largest down: it is the one that spills over into a smaller one.
        for number, text in reversed(texts.items()):
            with noting(f"That sequence is in block {number:,}, beside others in {numbers}."):
                judge(rig, [text])


def _attention(bench: Bench) -> Part:
    """With one KV head, which halves the cache, if the platform takes that."""
    choices = [attention_part("attention", bench.shapes.layer(2, n)) for n in (1, 2)]
    return bench.models(choices)[0].parts[0]


def _short(rig: Rig) -> list[Text]:
    texts = [rig.text(9), rig.text(3)]
    rig.generate(texts, decodes=1)
    return texts


def _long_contexts(bench: Bench, own: list[Part]) -> None:
    limits = bench.subject.limits(max_model_len=_CONTEXTS[-1], max_num_seqs=1)
    model = bench.model(*own)
    if reason := bench.subject.refusal(model.spec, **limits):
        raise Skipped(f"the platform refuses it: {reason}")
    rig, budget = bench.loaded(model, **limits)
    rig.num_blocks = 1 + -(-limits["max_model_len"] // rig.block_size)
    rig.group_blocks = (rig.num_blocks,) * len(rig.group_blocks)
    if rig.num_blocks * (budget.block_bytes + sum(budget.group_block_bytes)) > budget.free_bytes:
        raise Skipped(f"the cache has no room for {limits['max_model_len']:,} tokens")
    rig.allocate()

    def run(length: int) -> None:
        text = _with_long_past(rig, length)
        rig.generate([text], decodes=1)
        judge(rig, [text], least_tolerance=_LONG_SUM_TOLERANCE)

    _climb(bench, rig, "max_model_len", _CONTEXTS, "tokens of context", run)


def _with_long_past(rig: Rig, length: int) -> Text:
    """All but its last tokens are cached. Blocks with equal tokens are one, to save time."""
    size, random = rig.block_size, np.random.default_rng(length)
    tokens = np.resize(random.integers(POISON + 1, parts.FIRST_NEEDLE, size), length)
    past = max(0, length - 5) // size * size
    # Just past each type's range, around the start of each window, and among the new tokens.
    needles = [1, *((1 << bits) + 1 for bits in (8, 11, 15, 16)), *range(length - 5, length)]
    for layer in rig.model.spec.layers:
        needles += range(length - (layer.window or 0) - 3, length - (layer.window or 0) + 1)
    needles = sorted({position for position in needles if 0 <= position < length})
    tokens[needles] = random.choice(range(parts.FIRST_NEEDLE, TOKENS), len(needles), replace=False)
    distinct, table = np.unique(tokens[:past].reshape(-1, size), axis=0, return_inverse=True)
    writer, text = rig.text(distinct.size), rig.text(length - past)
    writer.tokens = distinct.ravel().tolist()
    rig.run({writer: distinct.size})
    for own, written in zip(text.tables, writer.tables, strict=True):
        own[:0] = np.take(written, table.ravel()).tolist()
    text.tokens, text.done = tokens.tolist(), past
    return text


def _climb(
    bench: Bench, rig: Rig, limit: str, sizes: Sequence[int], unit: str, run: Callable[[int], Any]
) -> None:
    """Runs each size, as far as that limit of the worker's `Config` allows."""
    most, right, seconds = getattr(rig.config, limit), 0, 0.0
    # With static shapes, warm-up has already run the largest step.
    timed = bench.subject.simulate and not rig.config.capabilities.static_shapes
    for size in sorted({min(size, most) for size in sizes}):
        if timed and right and seconds * size / right > _SIMULATION_SECONDS:
            raise Skipped(
                f"right with {right:,} {unit}; {size:,} would take the simulation too long, "
                "so run the device tier"
            )
        began = time.thread_time()
        rig.free_blocks()
        with noting(
            f"That is with {size:,} {unit}." + f" With {right:,} it is right." * bool(right)
        ):
            run(size)
        right, seconds = size, time.thread_time() - began
    if most < sizes[-1]:
        reason = bench.subject.refusal(bench.shapes.model, **{limit: sizes[-1]})
        raise Skipped(f"right with {most:,} {unit}; the platform refuses {sizes[-1]:,}: {reason}")
