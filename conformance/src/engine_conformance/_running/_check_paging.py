"""Checks of the paged cache, and of the kinds of batch that the scheduler makes."""

from dataclasses import replace

import numpy as np

from engine.contract import SCRATCH_BLOCK, Feature
from engine_conformance._running._batches import Chunk, Text, batch_of, fits, sampling_of
from engine_conformance._running._bench import Bench
from engine_conformance._running._judging import judge
from engine_conformance._running._parts import parts_of
from engine_conformance._running._rig import Rig
from engine_conformance._running._synthetic import PADDING, POISON, attention_part
from engine_conformance._running._verdicts import Skipped, require


def batched(bench: Bench) -> None:
    rig = _rig(bench)
    size = rig.block_size
    texts = [rig.text(length + 2) for length in (size + 5, 1, size, 7)]
    late = texts[2]
    rig.run({text: len(text.tokens) - 2 for text in texts if text is not late})
    # A prompt among decodes, if the platform mixes them; then the same texts in another order.
    rig.run({text: len(text.tokens) - 1 for text in texts})
    rig.run({text: len(text.tokens) for text in reversed(texts)})
    judge(rig, texts)


def chunked(bench: Bench) -> None:
    rig = _rig(bench)
    size, longest = rig.block_size, rig.config.max_model_len
    text = rig.text(longest)
    for end in (size - 1, size + 2, 2 * size, longest - 1, longest):
        rig.run({text: end})
    judge(rig, [text])


def shared_prefix(bench: Bench) -> None:
    rig = _rig(bench)
    size = rig.block_size
    first = rig.text(2 * size + 3)
    rig.run({first: 2 * size + 2})
    texts = [first, rig.text(size + 6), rig.text(2 * size + 4), rig.text(6)]
    for text, shared in ((texts[1], 1), (texts[2], 2)):
        text.done = shared * size
        text.tokens[: text.done] = first.tokens[: text.done]
        text.blocks[:shared] = first.blocks[:shared]
    rig.generate(texts, decodes=1)
    judge(rig, texts)


def rejected_drafts(bench: Bench) -> None:
    if not bench.subject.capabilities().speculation:
        raise Skipped("the platform declares no speculation")
    rig = _rig(bench)
    size = rig.block_size
    texts = [rig.text(size + 6), rig.text(9)]
    rig.run({text: len(text.tokens) - 8 for text in texts})
    for accepted in (1, 3, 2):
        guess_and_reject(rig, texts, accepted)
    rig.generate(texts, decodes=1)
    judge(rig, texts)


def guess_and_reject(rig: Rig, texts: list[Text], accepted: int) -> None:
    """Each text runs so many of its tokens and then two wrong ones, which are taken back."""
    drafts = [replace(t, tokens=[*t.tokens[: t.done + accepted], PADDING, 7]) for t in texts]
    rig.run({draft: len(draft.tokens) for draft in drafts})
    for text in texts:
        text.done += accepted
        text.logits = {p: row for p, row in text.logits.items() if p < text.done}


def buckets(bench: Bench) -> None:
    if not bench.subject.capabilities().buckets:
        raise Skipped("the platform declares no buckets")
    rig = _rig(bench)
    config = rig.config
    long = rig.text(config.max_model_len)
    rig.run({long: len(long.tokens)})
    others = [rig.text(config.max_model_len) for _ in range(config.max_num_seqs - 1)]
    for bucket in config.capabilities.buckets:
        context = min(bucket.context_len, config.max_model_len)
        count = min(bucket.sequences, config.max_num_seqs)
        tokens = min(bucket.tokens, config.max_num_batched_tokens)
        length = min(bucket.query_len, context, tokens // count)
        texts = [Text(long.tokens, long.blocks, done=context - length)]
        texts += [Text(other.tokens, other.blocks) for other in others[: count - 1]]
        rows = min(length, min(bucket.logit_rows, config.max_logit_rows) // count)
        rig.step([Chunk(text, length, rows) for text in texts])
        judge(rig, texts, setting=f", with {bucket} full")


def overlap(bench: Bench) -> None:
    bench.need(Feature.OVERLAP)
    rig = _rig(bench)
    texts = [rig.text(length) for length in (5, 6, 7)]
    rig.run({text: len(text.tokens) - 2 for text in texts})
    carry_last_tokens(rig, texts)
    judge(rig, texts)


def carry_last_tokens(rig: Rig, texts: list[Text]) -> None:
    """Two decode steps in flight. The first two texts take their last tokens from the first."""
    while not fits(rig.config, [Chunk(text, 1) for text in texts]):
        texts = texts[:-1]
    carried = texts[:2]
    sampling = sampling_of([{"forced_id": text.tokens[-1]} for text in carried])
    first = rig.submit([Chunk(text, 1) for text in carried], sampling)
    chunks = [Chunk(text, 1) for text in reversed(texts)]
    rows = np.array([carried.index(c.text) if c.text in carried else -1 for c in chunks], np.int32)
    batch = batch_of(chunks, rig.config)
    token_ids = np.where(rows >= 0, np.int32(PADDING), batch.token_ids)
    rig.step(chunks, replace(batch, token_ids=token_ids, carried_rows=rows))
    chosen, wanted = rig.result(first, sampling).token_ids.tolist(), sampling.forced_ids.tolist()
    require(chosen == wanted, f"the tokens {wanted}, read after the next step has run", chosen)


def stays_warm(bench: Bench) -> None:
    bench.close()  # Other checks' steps would have warmed it.
    rig = _rig(bench)
    watch, runs = rig.compiles, []
    for _ in range(2):
        before = watch.model_runs
        for lengths in ((2,), (3, 10, 4), (rig.block_size + 2, 2), (29,)):
            rig.free_blocks()
            rig.generate([rig.text(length) for length in lengths], decodes=1)
        runs.append(watch.model_runs - before)
    expected = "nothing compiles once `allocate` has returned"
    require(not watch.late, expected, f"{watch.late} compilations")
    # Eager code runs as often the second time. What is traced for a new shape does not.
    require(
        runs[0] <= runs[1], expected, f"the model was traced for {runs[0] - runs[1]} new shapes"
    )
    if not watch.uses_dynamo and (watch.opaque or not runs[1]):
        raise Skipped(
            "the model was not traced again, but the kit cannot see whether "
            f"{f'the {watch.opaque} from `Compiler.compile`' if watch.opaque else 'the worker'} "
            "compiles by itself"
        )


def isolation(bench: Bench) -> None:
    rig = _rig(bench)
    size, last = rig.block_size, rig.num_blocks - 1
    # They surround the writer's blocks, and hold the last slot, which is where -1 points.
    victims = [rig.text(2 * size + 1, [1, 3, 7]), rig.text(2 * size + 1, [5, last, 8])]
    rig.run(dict.fromkeys(victims, 2 * size))
    writer = Text([POISON] * (2 * size + 2), [4, 2, 6])
    for end in (size, 2 * size + 1, 2 * size + 2):
        rig.run_unread({writer: end})
    rig.generate(victims, decodes=0)
    judge(rig, victims)


def stale(bench: Bench) -> None:
    rig = _rig(bench)
    size = rig.block_size
    texts = [rig.text(size + 2, [2, 1]), rig.text(6, [3])]
    tables = [[SCRATCH_BLOCK], [1, 2, 3, 4]]
    for table in tables:
        rig.run_unread({Text([POISON] * size * len(table), table): size * len(table)})
    rig.run(dict.fromkeys(texts, 3))
    rig.generate(texts, decodes=2)
    judge(rig, texts)


def _rig(bench: Bench) -> Rig:
    size = bench.subject.capabilities().block_size
    candidates = parts_of(bench.shapes, "attention.grouped-heads", "attention.causal")
    layer = bench.models(candidates)[0].parts[0].layer
    assert layer is not None
    parts = [
        attention_part("the full context", layer),
        attention_part("a window across blocks", replace(layer, window=size + 3)),
    ]
    return bench.rig(bench.models(parts)[0], **bench.long_limits())
