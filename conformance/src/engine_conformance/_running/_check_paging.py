"""Checks of the paged cache, and of the kinds of batch that the scheduler makes."""

from dataclasses import replace

import numpy as np

from engine.contract import SCRATCH_BLOCK, Feature
from engine_conformance._running._batches import Chunk, Text, batch_of, fits, sampling_of
from engine_conformance._running._bench import Bench
from engine_conformance._running._judging import judge
from engine_conformance._running._parts import GROUPED, PLAIN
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
        length = min(bucket.query_len, context, config.max_num_batched_tokens // count)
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
    while not fits(rig.config, [Chunk(text, 1) for text in texts]):
        texts.pop()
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
    judge(rig, texts)


def stays_warm(bench: Bench) -> None:
    rig = _rig(bench)
    for lengths in ((2,), (3, 10, 4), (rig.block_size + 2, 2)):
        rig.free_blocks()
        rig.generate([rig.text(length) for length in lengths], decodes=1)
    late = rig.late_compiles
    require(not late, "nothing compiles once `allocate` has returned", f"{late} compilations")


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
    layer = (GROUPED if bench.models([GROUPED]) else PLAIN).layer
    assert layer is not None
    parts = [
        attention_part("the full context", layer),
        attention_part("a window across blocks", replace(layer, window=size + 3)),
    ]
    return bench.rig(bench.models(parts)[0], **bench.long_limits())
