"""Checks of the features behind embedding models, images and adapters."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.contract import Batch, Feature, LoraMatrices
from engine_conformance._running import _extra_parts as parts
from engine_conformance._running._batches import Text, batch_of, steps
from engine_conformance._running._bench import Bench
from engine_conformance._running._check_features import poison_scratch, run_parts
from engine_conformance._running._extras import LORA, Adapter
from engine_conformance._running._judging import judge
from engine_conformance._running._reference import Array
from engine_conformance._running._rig import Rig
from engine_conformance._running._synthetic import POISON, attention_part, projected
from engine_conformance._running._verdicts import Skipped, noting, require


def pooling(bench: Bench) -> None:
    bench.need(Feature.POOLING)
    shapes, limits = bench.shapes, bench.subject.limits(max_num_seqs=4)
    causal = projected(attention_part("a decoder's layer", shapes.layer(2, 2)), shapes)
    decoder = bench.model(causal, pooling=True)
    if reason := bench.subject.refusal(decoder.spec, **limits):
        raise Skipped(f"the platform refuses it: {reason}")
    encoder = bench.model(parts.encoder_layer(shapes), pooling=True)
    for model in decoder, encoder:
        if not bench.subject.refusal(model.spec, **limits):
            rig = bench.rig(model, **limits)
            judge(rig, _pooled(rig))
            rig.require_warm()


def bidirectional_attention(bench: Bench) -> None:
    bench.need(Feature.BIDIRECTIONAL_ATTENTION)
    shapes = bench.shapes
    needed = [
        parts.bidirectional(shapes, "a bidirectional layer", 2, 1),
        attention_part("a causal layer beside it", shapes.layer(2, 1)),
    ]
    optional = [
        parts.bidirectional(shapes, "a window of 5", 2, 1, window=5),
        parts.bidirectional(shapes, "softcap and sinks", 2, 1, softcap=1.5, sinks=True),
    ]
    run_parts(bench, _with_spans, needed, optional, **bench.long_limits())


def input_embeddings(bench: Bench) -> None:
    bench.need(Feature.INPUT_EMBEDDINGS)
    run_parts(bench, _with_embeddings, [parts.embeddings(bench.shapes)])


def lora(bench: Bench) -> None:
    bench.need(Feature.LORA)
    limits = bench.subject.limits(max_num_seqs=4)
    run_parts(bench, _with_adapters, parts.lora_targets(bench.shapes), **limits)


class _Read(NamedTuple):
    batch: Batch
    places: list[tuple[Text, int]]
    """Each token's text and position."""
    future: Future[Array]
    early: Array | None
    """A copy of the rows from before the next step."""


def _pooled(rig: Rig) -> list[Text]:
    """Steps that want every row, each sequence's first and last, and its last alone."""
    overlap = Feature.OVERLAP in rig.config.capabilities.features
    texts: list[Text] = []
    reads: list[_Read] = []
    for lengths, kept in ((21, 1, 33, 9), "all"), ((7, 18, 2), "ends"), ((12, 5), "last"):
        rig.free_blocks()
        own = [rig.text(length) for length in lengths]
        for text in own if Feature.BIDIRECTIONAL_ATTENTION in rig.model.spec.requires else ():
            text.extras.add_span(0, len(text.tokens))
        for chunks in steps(rig.config, {text: len(text.tokens) for text in own}):
            batch = batch_of(chunks, rig.config)
            firsts, lasts = batch.query_start[:-1], batch.query_start[1:] - 1
            fewer = np.union1d(lasts, firsts if kept == "ends" else lasts)
            if kept != "all" and len(fewer) <= len(batch.logit_rows):
                batch = replace(batch, logit_rows=fewer)
            places = [(c.text, c.text.done + i) for c in chunks for i in range(c.length)]
            rig.forward(chunks, batch)
            future = rig.read_outputs()
            # With overlap, core may start the next step before it looks.
            early = None if overlap and len(reads) % 2 else rig.outputs(future, batch).copy()
            reads.append(_Read(batch, places, future, early))
        texts += own
    for batch, places, future, early in reads:
        rows = rig.outputs(future, batch)
        same = early is None or np.array_equal(rows, early, equal_nan=True)
        require(same, "the rows of `read_outputs` outlast later steps", "a later step changed them")
        for index, row in zip(batch.logit_rows, rows, strict=True):
            text, position = places[index]
            text.logits[position] = row
    return texts


def _with_spans(rig: Rig) -> list[Text]:
    """Whole sequences as an encoder's, and spans among text as pictures are."""
    size = rig.block_size * -(-12 // rig.block_size)
    pictured, whole, short, leading = texts = [rig.text(n) for n in (size + 100, 21, 3, 12)]
    for text in whole, short:
        # So NaN lies just past the end of these spans.
        tokens = [POISON] * len(text.blocks) * rig.block_size
        rig.run_unread({Text(tokens, text.blocks): len(tokens)})
        text.extras.add_span(0, len(text.tokens))
    # Two spans have one token between them, one begins a chunk, and one is longer than a tile.
    for start, stop in (2, 7), (8, 11), (size + 3, size + 9), (size + 14, size + 90):
        pictured.extras.add_span(start, stop)
    leading.extras.add_span(0, 6)
    poison_scratch(rig)
    rig.run({whole: 21, leading: 10, pictured: size})
    # No spans, where the step before had some.
    rig.run({pictured: size + 3})
    rig.run({leading: 11, pictured: size + 98, short: 3})
    rig.generate([pictured, leading], decodes=1)
    return texts


def _with_embeddings(rig: Rig) -> list[Text]:
    """Rows that move, shrink, vanish and return, so that any that are left behind show."""
    texts: list[Text] = []
    # For each step, its prompts' lengths and the positions that have embeddings.
    schedule: list[list[tuple[int, Iterable[int]]]] = [
        [(30, range(3, 29)), (9, [0, 8])],
        [(5, [1, 2])],
        [(28, []), (11, [])],
        [(6, []), (20, [0, 7, 8, 17, 18])],
    ]
    for prompts in schedule:
        rig.free_blocks()
        own = [rig.text(length + 1) for length, _ in prompts]
        for text, (_, positions) in zip(own, prompts, strict=True):
            text.extras.embeddings = rig.random_embeddings(positions)
        rig.run({text: len(text.tokens) - 1 for text in own})
        texts += own
    # A chunk of one token looks like a decode step.
    own[1].extras.embeddings |= rig.random_embeddings([20])
    rig.generate(own, decodes=0)
    return texts


def _with_adapters(rig: Rig) -> list[Text]:
    """Adapters beside the base in one batch, and then other adapters in their slots."""

    def run(circumstance: str, *slots: int) -> int:
        rig.free_blocks()
        before, texts = rig.compiles.model_runs, [rig.text(n) for n in (36, 3, 19, 7)]
        for text, slot in zip(texts, slots, strict=True):
            rig.use_slot(text, slot)
        rig.run({text: len(text.tokens) - 1 for text in texts})
        rig.generate(texts[::-1], decodes=0)
        with noting(f"That is {circumstance}."):
            judge(rig, texts)
        return rig.compiles.model_runs - before

    run("with three adapters and the base in one batch", 2, 0, LORA.max_loras, 1)
    # Eager code runs as often each time. What is traced again for an adapter does not.
    usual = run("with no adapter in the batch", 0, 0, 0, 0)
    rig.load_lora(1, rig.random_adapter(3, 0, 0, 0, 9))
    rig.load_lora(2, _all_nan(rig.random_adapter(LORA.max_rank)))
    runs = run("after slot 1 got lower ranks and fewer targets, and slot 2 NaN", 1, 3, 0, 1)
    rig.load_lora(2, rig.random_adapter(2))
    rig.load_lora(3, {})
    runs = max(runs, run("after slot 2 got rank 2 in place of NaN, and slot 3 nothing", 3, 2, 2, 1))
    require(runs <= usual, "`load_lora` compiles nothing", "the model was traced again")
    return []


def _all_nan(adapter: Adapter) -> Adapter:
    return {
        name: [part and LoraMatrices(a=part.a * np.nan, b=part.b * np.nan) for part in target]
        for name, target in adapter.items()
    }
