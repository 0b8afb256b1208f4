"""Checks of the paged KV cache, and of the kinds of batch that the scheduler makes."""

from dataclasses import replace

from engine.contract import SCRATCH_BLOCK, Feature
from engine_conformance._running._assertions import Skipped, require
from engine_conformance._running._cases._ops import cases_of
from engine_conformance._running._cases._synthetic import NAN_TOKEN, attention_case
from engine_conformance._running._checks._registry import CheckList
from engine_conformance._running._fixtures._batches import Chunk, Seq
from engine_conformance._running._fixtures._comparison import assert_correct
from engine_conformance._running._fixtures._driver import WorkerDriver
from engine_conformance._running._fixtures._harness import Harness
from engine_conformance._running._fixtures._scenarios import carry_last_tokens, draft_and_reject

checks = CheckList()


@checks.add(
    "attention.batched",
    "sequences in one batch, prompts among decodes, each get the result they would alone",
    suspect="attention.attend",
    fix="Take each sequence's tokens, length and blocks from its own row of the batch.",
)
def batched(harness: Harness) -> None:
    driver = _start(harness)
    size = driver.block_size
    seqs = [driver.new_seq(length + 2) for length in (size + 5, 1, size, 7)]
    late = seqs[2]
    driver.run({seq: len(seq.tokens) - 2 for seq in seqs if seq is not late})
    # A prompt among decodes, if the platform mixes them; then the same sequences in another order.
    driver.run({seq: len(seq.tokens) - 1 for seq in seqs})
    driver.run({seq: len(seq.tokens) for seq in reversed(seqs)})
    assert_correct(driver, seqs)


@checks.add(
    "attention.chunked",
    "a prompt of full length, in uneven chunks and scattered blocks, equals the whole",
    suspect="attention.attend",
    fix="Attend to `past_lens` cached tokens as well, finding each through `block_tables`.",
)
def chunked(harness: Harness) -> None:
    driver = _start(harness)
    size, longest = driver.block_size, driver.config.max_model_len
    seq = driver.new_seq(longest)
    for end in (size - 1, size + 2, 2 * size, longest - 1, longest):
        driver.run({seq: end})
    assert_correct(driver, [seq])


@checks.add(
    "attention.shared-prefix",
    "sequences that share cached blocks run beside one that has none",
    suspect="attention.attend",
    fix="Keep no state between steps but the cache: a batch is complete in itself.",
)
def shared_prefix(harness: Harness) -> None:
    driver = _start(harness)
    size = driver.block_size
    first = driver.new_seq(2 * size + 3)
    driver.run({first: 2 * size + 2})
    seqs = [first, driver.new_seq(size + 6), driver.new_seq(2 * size + 4), driver.new_seq(6)]
    for seq, shared in ((seqs[1], 1), (seqs[2], 2)):
        seq.done = shared * size
        seq.tokens[: seq.done] = first.tokens[: seq.done]
        seq.blocks[:shared] = first.blocks[:shared]
    driver.generate(seqs, decodes=1)
    assert_correct(driver, seqs)


@checks.add(
    "attention.rejected-drafts",
    "tokens that are taken back leave no trace once others have their positions",
    suspect="attention.attend",
    fix="Overwrite a slot that is written again, or declare `speculation=False`.",
)
def rejected_drafts(harness: Harness) -> None:
    if not harness.under_test.capabilities().speculation:
        raise Skipped("the platform declares no speculation")
    driver = _start(harness)
    size = driver.block_size
    seqs = [driver.new_seq(size + 6), driver.new_seq(9)]
    driver.run({seq: len(seq.tokens) - 8 for seq in seqs})
    for accepted in (1, 3, 2):
        draft_and_reject(driver, seqs, accepted)
    driver.generate(seqs, decodes=1)
    assert_correct(driver, seqs)


@checks.add(
    "compiler.buckets",
    "each declared bucket is right when it is full",
    suspect="compiler.compile",
    fix="Make all that varies between batches an input of the compiled function.",
)
def buckets(harness: Harness) -> None:
    if not harness.under_test.capabilities().buckets:
        raise Skipped("the platform declares no buckets")
    driver = _start(harness)
    config = driver.config
    long = driver.new_seq(config.max_model_len)
    driver.run({long: len(long.tokens)})
    others = [driver.new_seq(config.max_model_len) for _ in range(config.max_num_seqs - 1)]
    for bucket in config.capabilities.buckets:
        context = min(bucket.context_len, config.max_model_len)
        count = min(bucket.sequences, config.max_num_seqs)
        tokens = min(bucket.tokens, config.max_num_batched_tokens)
        length = min(bucket.query_len, context, tokens // count)
        seqs = [Seq(long.tokens, long.blocks, done=context - length)]
        seqs += [Seq(other.tokens, other.blocks) for other in others[: count - 1]]
        rows = min(length, min(bucket.logit_rows, config.max_logit_rows) // count)
        driver.step([Chunk(seq, length, rows) for seq in seqs])
        assert_correct(driver, seqs, setting=f", with {bucket} full")


@checks.add(
    "feature.overlap",
    "a step takes its tokens from the one before, whose result stays valid",
    suspect="worker.forward",
    fix="Fill in `Batch.carried_rows` from the last `sample`, or drop Feature.OVERLAP.",
)
def overlap(harness: Harness) -> None:
    harness.skip_unless_declared(Feature.OVERLAP)
    driver = _start(harness)
    seqs = [driver.new_seq(length) for length in (5, 6, 7)]
    driver.run({seq: len(seq.tokens) - 2 for seq in seqs})
    carry_last_tokens(driver, seqs)
    assert_correct(driver, seqs)


@checks.add(
    "compiler.warm-up",
    "nothing is compiled or traced after `allocate`",
    suspect="compiler.compile",
    fix="Declare a bucket for each shape, and compile them all in `allocate`.",
)
def stays_warm(harness: Harness) -> None:
    harness.close()  # Other checks' steps would have warmed it.
    driver = _start(harness)
    watch, runs = driver.compiles, []
    for _ in range(2):
        before = watch.model_runs
        for lengths in ((2,), (3, 10, 4), (driver.block_size + 2, 2), (29,)):
            driver.free_blocks()
            driver.generate([driver.new_seq(length) for length in lengths], decodes=1)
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


@checks.add(
    "attention.isolation",
    "a sequence and its padding write to no other sequence's block",
    suspect="attention.attend",
    fix="Write only the slots of `engine.sdk.token_slots`; padding goes to SCRATCH_BLOCK.",
)
def isolation(harness: Harness) -> None:
    driver = _start(harness)
    size, last = driver.block_size, driver.num_blocks - 1
    # They surround the writer's blocks, and hold the last slot, which is where -1 points.
    neighbours = [
        driver.new_seq(2 * size + 1, [1, 3, 7]),
        driver.new_seq(2 * size + 1, [5, last, 8]),
    ]
    driver.run(dict.fromkeys(neighbours, 2 * size))
    writer = Seq([NAN_TOKEN] * (2 * size + 2), [4, 2, 6])
    for end in (size, 2 * size + 1, 2 * size + 2):
        driver.run_ignoring_logits({writer: end})
    driver.generate(neighbours, decodes=0)
    assert_correct(driver, neighbours)


@checks.add(
    "attention.stale",
    "NaN in free blocks, the scratch block and a block's tail reaches no result",
    suspect="attention.attend",
    fix="Do not read past a sequence's end, or replace what is read: 0 times NaN is NaN.",
)
def stale(harness: Harness) -> None:
    driver = _start(harness)
    size = driver.block_size
    seqs = [driver.new_seq(size + 2, [2, 1]), driver.new_seq(6, [3])]
    tables = [[SCRATCH_BLOCK], [1, 2, 3, 4]]
    for table in tables:
        driver.run_ignoring_logits({Seq([NAN_TOKEN] * size * len(table), table): size * len(table)})
    driver.run(dict.fromkeys(seqs, 3))
    driver.generate(seqs, decodes=2)
    assert_correct(driver, seqs)


def _start(harness: Harness) -> WorkerDriver:
    size = harness.under_test.capabilities().block_size
    candidates = cases_of(harness.shapes, "attention.grouped-heads", "attention.causal")
    layer = harness.models(candidates)[0].cases[0].layer
    assert layer is not None
    cases = [
        attention_case("the full context", layer),
        attention_case("a window across blocks", replace(layer, window=size + 3)),
    ]
    return harness.start(harness.models(cases)[0], **harness.long_limits())
