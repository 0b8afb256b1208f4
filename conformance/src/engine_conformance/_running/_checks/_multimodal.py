"""Checks of what images need. Encoders need bidirectional attention too."""

from collections.abc import Iterable

from engine.contract import Feature
from engine_conformance._running._cases._multimodal import bidirectional, embeddings
from engine_conformance._running._cases._synthetic import NAN_TOKEN, attention_case
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._batches import Seq
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._scenarios import fill_scratch_with_nan

checks = CheckList()


@checks.add_feature(
    Feature.BIDIRECTIONAL_ATTENTION,
    "whole sequences and spans among text, beside a causal layer, also with a window",
    suspect="attention.attend",
    fix="In a `bidirectional` layer alone, let a token see the positions before its "
    "`attention_ends`. A window limits only how far back it sees.",
)
def bidirectional_attention(harness: Harness) -> None:
    shapes = harness.shapes
    needed = [
        bidirectional(shapes, "a bidirectional layer", 2, 1),
        attention_case("a causal layer beside it", shapes.layer(2, 1)),
    ]
    optional = [
        bidirectional(shapes, "a window of 5", 2, 1, window=5),
        bidirectional(shapes, "softcap and sinks", 2, 1, softcap=1.5, sinks=True),
    ]
    harness.run_cases(_with_spans, needed, optional, **harness.long_limits())


@checks.add_feature(
    Feature.INPUT_EMBEDDINGS,
    "each step's embeddings reach their tokens, and all other tokens get zeros",
    suspect="worker.forward",
    fix="Begin each step with zeros, and put `input_embeddings` at `embedding_rows`.",
)
def input_embeddings(harness: Harness) -> None:
    harness.run_cases(_with_embeddings, [embeddings(harness.shapes)])


def _with_spans(driver: WorkerDriver) -> list[Seq]:
    """Whole sequences, as in an encoder, and spans among text, as for images."""
    size = driver.block_size * -(-12 // driver.block_size)
    with_images, whole, short, leading = seqs = [driver.new_seq(n) for n in (size + 100, 21, 3, 12)]
    for seq in whole, short:
        # So NaN lies just past the end of these spans.
        tokens = [NAN_TOKEN] * len(seq.blocks) * driver.block_size
        driver.run_ignoring_logits({Seq(tokens, seq.blocks): len(tokens)})
        seq.inputs.add_span(0, len(seq.tokens))
    # Two spans have one token between them, one begins a chunk, and one is longer than a tile.
    for start, stop in (2, 7), (8, 11), (size + 3, size + 9), (size + 14, size + 90):
        with_images.inputs.add_span(start, stop)
    leading.inputs.add_span(0, 6)
    fill_scratch_with_nan(driver)
    driver.run({whole: 21, leading: 10, with_images: size})
    # No spans, where the step before had some.
    driver.run({with_images: size + 3})
    driver.run({leading: 11, with_images: size + 98, short: 3})
    driver.generate([with_images, leading], decodes=1)
    return seqs


def _with_embeddings(driver: WorkerDriver) -> list[Seq]:
    """Rows that move, shrink, vanish and return, so that any that are left behind show."""
    seqs: list[Seq] = []
    # For each step, its prompts' lengths and the positions that have embeddings.
    schedule: list[list[tuple[int, Iterable[int]]]] = [
        [(30, range(3, 29)), (9, [0, 8])],
        [(5, [1, 2])],
        [(28, []), (11, [])],
        [(6, []), (20, [0, 7, 8, 17, 18])],
    ]
    for prompts in schedule:
        driver.free_blocks()
        own = [driver.new_seq(length + 1) for length, _ in prompts]
        for seq, (_, positions) in zip(own, prompts, strict=True):
            seq.inputs.embeddings = driver.random_embeddings(positions)
        driver.run({seq: len(seq.tokens) - 1 for seq in own})
        seqs += own
    # A chunk of one token looks like a decode step.
    own[1].inputs.embeddings |= driver.random_embeddings([20])
    driver.generate(own, decodes=0)
    return seqs
