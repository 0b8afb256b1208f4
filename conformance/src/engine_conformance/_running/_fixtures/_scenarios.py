"""Series of steps that several checks run a worker through."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from engine.contract import SCRATCH_BLOCK
from engine_conformance._running._assertions import require
from engine_conformance._running._cases._synthetic import NAN_TOKEN, PAD_TOKEN
from engine_conformance._running._fixtures._batches import Chunk, Seq, batch_of, fits, sampling_of
from engine_conformance._running._fixtures._driver import WorkerDriver

Scenario = Callable[[WorkerDriver], list[Seq]]


def prefill_and_decode(driver: WorkerDriver, batched: bool = True) -> list[Seq]:
    """Two prompts, and decode steps that take the longer one into a new block."""
    seqs = [driver.new_seq(driver.block_size * -(-32 // driver.block_size) + 2), driver.new_seq(8)]
    for together in [seqs] if batched else [seqs[:1], seqs[1:]]:
        driver.generate(together, decodes=3)
    return seqs


def fill_scratch_with_nan(driver: WorkerDriver) -> None:
    config = driver.config
    # A full bucket has no padding, which would overwrite the NaN.
    length = max([driver.block_size, *(bucket.query_len for bucket in config.capabilities.buckets)])
    length = min(length, config.max_model_len, config.max_num_batched_tokens)
    table = [SCRATCH_BLOCK] * -(-length // driver.block_size)
    seq = Seq([NAN_TOKEN] * length, table, group_blocks=[table] * len(driver.group_blocks))
    driver.run_ignoring_logits({seq: length})


def fork(driver: WorkerDriver, parent: Seq, length: int) -> Seq:
    """A sequence whose prefix is all that its parent has cached, which must be whole blocks."""
    seq = driver.new_seq(length)
    seq.tokens[:0] = parent.tokens[: parent.done]
    for own, shared in zip(seq.tables, parent.tables, strict=True):
        own[:0] = shared[: parent.done // driver.block_size]
    seq.done, seq.slot, seq.next_slot = parent.done, parent.slot, seq.slot
    return seq


def draft_and_reject(driver: WorkerDriver, seqs: list[Seq], accepted: int) -> None:
    """Each sequence runs `accepted` right draft tokens and two wrong ones, which are rejected."""
    drafts = [replace(s, tokens=[*s.tokens[: s.done + accepted], PAD_TOKEN, 7]) for s in seqs]
    driver.run({draft: len(draft.tokens) for draft in drafts})
    for seq in seqs:
        seq.done += accepted
        seq.logits = {p: row for p, row in seq.logits.items() if p < seq.done}


def carry_last_tokens(driver: WorkerDriver, seqs: list[Seq]) -> None:
    """Two decode steps in flight. The first two sequences take their last tokens from the first."""
    while not fits(driver.config, [Chunk(seq, 1) for seq in seqs]):
        seqs = seqs[:-1]
    carried = seqs[:2]
    sampling = sampling_of([{"forced_id": seq.tokens[-1]} for seq in carried])
    first = driver.submit([Chunk(seq, 1) for seq in carried], sampling)
    chunks = [Chunk(seq, 1) for seq in reversed(seqs)]
    rows = np.array([carried.index(c.seq) if c.seq in carried else -1 for c in chunks], np.int32)
    batch = batch_of(chunks, driver.config)
    token_ids = np.where(rows >= 0, np.int32(PAD_TOKEN), batch.token_ids)
    driver.step(chunks, replace(batch, token_ids=token_ids, carried_rows=rows))
    chosen, wanted = driver.result(first, sampling).token_ids.tolist(), sampling.forced_ids.tolist()
    require(chosen == wanted, f"the tokens {wanted}, read after the next step has run", chosen)
