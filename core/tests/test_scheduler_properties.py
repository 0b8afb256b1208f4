"""Random traffic against a stand-in for the device, which holds what each cache slot was given."""

import random
import zlib
from collections import deque

import numpy as np
import pytest

from engine import SamplingParams
from engine._speculation import Speculation
from engine.contract import SCRATCH_BLOCK, Bucket, Capabilities, Feature, StepResult
from engine.scheduling.blocks import BlockPool
from engine.scheduling.prompt import Prompt
from engine.scheduling.room import Limits
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

VOCAB, CONTEXT = 6, 40


def next_token(history):
    """Mostly a cycle, so that guesses are often right, and otherwise anything."""
    noise = zlib.crc32(bytes(history))
    return (history[-1] + 1 if noise % 101 < 75 else noise) % VOCAB


class Device:
    """A slot holds the whole history behind its token, as a real key does, so no misread hides."""

    def __init__(self, limits, capabilities, num_blocks):
        self.limits, self.capabilities, self.num_blocks = limits, capabilities, num_blocks
        self.slots, self.chosen = {}, None

    def run(self, step):
        batch, size = step.batch, self.capabilities.block_size
        self.check_limits(batch)
        tokens = batch.token_ids.tolist()
        if batch.carried_rows is not None:
            assert Feature.OVERLAP in self.capabilities.features
            carried = zip(tokens, batch.carried_rows, strict=True)
            tokens = [token if row < 0 else self.chosen[row] for token, row in carried]
        histories, writes = [], {}
        for s, table in enumerate(batch.block_tables.tolist()):
            history = ()
            for position in range(batch.past_lens[s]):
                stored = self.slots[table[position // size], position % size]
                assert stored[:-1] == history, "a slot holds another sequence's token"
                history = stored
            for t in range(batch.query_start[s], batch.query_start[s + 1]):
                assert batch.positions[t] == len(history)
                block = table[len(history) // size]
                assert SCRATCH_BLOCK < block < self.num_blocks
                assert (batch.block_tables == block).sum() == 1, "a written block has two owners"
                writes[block, len(history) % size] = history = (*history, tokens[t])
                histories.append(history)
        self.slots |= writes
        rows = zip(batch.logit_rows, step.sampling.forced_ids.tolist(), strict=True)
        self.chosen = [next_token(histories[t]) if forced < 0 else forced for t, forced in rows]
        return StepResult(token_ids=np.array(self.chosen, np.int32))

    def check_limits(self, batch):
        lens, rows = batch.query_lens, batch.logit_rows.tolist()
        assert lens.min() >= 1 and batch.context_lens.max() <= CONTEXT
        assert len(lens) <= self.limits.max_num_seqs
        assert lens.sum() == len(batch.token_ids) <= self.limits.max_num_batched_tokens
        assert len(rows) <= self.limits.max_logit_rows
        assert rows == sorted(set(rows)) and set(batch.query_start[1:] - 1) <= set(rows)
        if not self.capabilities.mixed_batches:
            assert lens.max() == 1 or lens.min() > 1
        if self.capabilities.static_shapes:
            assert any(
                len(lens) <= bucket.sequences
                and lens.max() <= bucket.query_len
                and batch.context_lens.max() <= bucket.context_len
                and len(rows) <= bucket.logit_rows
                for bucket in self.capabilities.buckets
            )


def random_capabilities(rng):
    def bucket(context_len):
        sequences = rng.randint(1, 4)
        return Bucket(
            sequences=sequences,
            query_len=rng.choice([1, 1, 4, 16]),
            context_len=context_len,
            logit_rows=sequences + rng.choice([0, 6]),
        )

    return Capabilities(
        dtypes=("float32",),
        block_size=rng.choice([1, 2, 4, 16]),
        buckets=(bucket(CONTEXT), *(bucket(rng.randint(4, CONTEXT)) for _ in range(3))),
        static_shapes=rng.random() < 0.4,
        mixed_batches=rng.random() < 0.5,
        features=frozenset([Feature.OVERLAP] if rng.random() < 0.6 else []),
    )


def random_sequence(rng, stems):
    prompt = rng.choice(stems)[: rng.randint(1, 24)] + rng.choices(
        range(VOCAB), k=rng.randint(0, 4)
    )
    params = SamplingParams(
        prompt_logprobs=0 if rng.random() < 0.25 else None,
        presence_penalty=float(rng.random() < 0.1),
    )
    return Sequence(
        prompt=Prompt(prompt),
        client=rng.choice([0, 0, 0, 1, 2]),
        params=params,
        max_tokens=rng.randint(0, CONTEXT - len(prompt)),
        stop_ids={0} if rng.random() < 0.3 else set(),
        seed=0,
    )


def alone(sequence):
    tokens = sequence.prompt.tokens.copy()
    for _ in range(sequence.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in sequence.stop_ids:
            break
    return tokens


def assert_full(step, scheduler, limits, capabilities):
    """A step is as full as it may be: what it leaves out lacks room, or waits for its prefix."""
    batch, size = step.batch, capabilities.block_size
    if (
        capabilities.static_shapes
        or not capabilities.mixed_batches
        or len(batch.token_ids) == limits.max_num_batched_tokens
        or len(batch.logit_rows) == limits.max_logit_rows
        or scheduler.pool.free * size < CONTEXT
    ):
        return
    for left_out in set(scheduler.running) - {chunk.sequence for chunk in step.chunks}:
        assert left_out.length - left_out.prompt_len >= left_out.max_tokens
    filled = {b for c in step.chunks for b in c.sequence.blocks[max(0, c.start - 1) // size :]}
    sharing = sum(
        not filled.isdisjoint(
            scheduler.pool.lookup(s.prefix(block, size) for block in range(s.length // size))
        )
        for s in scheduler.waiting
    )
    assert sharing >= min(len(scheduler.waiting), limits.max_num_seqs - len(scheduler.running))


def run_traffic(seed):
    rng = random.Random(seed)
    capabilities = random_capabilities(rng)
    limits = Limits(
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([1, 5, 16, 64]),
        max_logit_rows=rng.choice([2, 8, 64]),
    )
    num_blocks = 1 + int(-(-CONTEXT // capabilities.block_size) * rng.choice([1, 1.5, 6]))
    scheduler = Scheduler(
        limits,
        capabilities,
        num_blocks=num_blocks,
        vocab_size=VOCAB,
        prefix_caching=seed % 4 > 0,
        speculation=Speculation(prompt_lookup_min=1) if seed % 3 == 0 else None,
    )
    device = Device(limits, capabilities, num_blocks)
    stems = [rng.choices(range(VOCAB), k=24) for _ in range(2)]
    sequences = [random_sequence(rng, stems) for _ in range(14)]
    arrivals, in_flight, aborted = deque(sequences), deque(), set()
    right_guesses = 0
    scored = {sequence: [] for sequence in sequences}

    for _ in range(5000):
        while arrivals and rng.random() < 0.4:
            scheduler.add(arrivals.popleft())
        if (live := [*scheduler.running, *scheduler.waiting]) and rng.random() < 0.02:
            aborted.add(victim := rng.choice(live))
            scheduler.finish(victim)
        preemptions = scheduler.preemptions
        if (not in_flight or rng.random() < 0.8) and (step := scheduler.schedule()):
            in_flight.append((step, device.run(step)))
            if scheduler.preemptions == preemptions:
                assert_full(step, scheduler, limits, capabilities)
            assert len(in_flight) <= 1 + (Feature.OVERLAP in capabilities.features)
        elif in_flight:
            step, result = in_flight.popleft()
            assert all(chunk.sequence.blocks for chunk in step.chunks), "freed while being written"
            for progress in scheduler.update(step, result):
                right_guesses += len(progress.token_rows[1:])
                scored[progress.sequence] += [result.token_ids[r] for r in progress.prompt_rows]
        elif not arrivals:
            break
        held = {block for sequence in sequences for block in sequence.blocks}
        assert len(held) + scheduler.pool.free == scheduler.pool.capacity

    assert all(sequence.finish_reason for sequence in sequences), "a request never ended"
    assert scheduler.pool.free == scheduler.pool.capacity, "a block leaked"
    for sequence in set(sequences) - aborted:
        assert sequence.prompt.tokens + sequence.output == alone(sequence)
        wants_scores = sequence.params.prompt_logprobs is not None
        assert scored[sequence] == (sequence.prompt.tokens[1:] if wants_scores else [])
    cache_hits = sum(sequence.cached_tokens or 0 for sequence in sequences)
    return scheduler.preemptions, cache_hits, right_guesses


@pytest.mark.parametrize("first_seed", range(0, 400, 50))
def test_any_traffic_gives_each_request_its_own_tokens(first_seed):
    outcomes = [run_traffic(seed) for seed in range(first_seed, first_seed + 50)]
    assert all(map(sum, zip(*outcomes, strict=True))), "the traffic no longer reaches these paths"


@pytest.mark.parametrize("seed", range(10))
def test_the_pool_never_hands_out_a_held_block(seed):
    rng, pool, holdings, contents = random.Random(seed), BlockPool(12), [], {}
    for _ in range(400):
        if holdings and rng.random() < 0.45:
            pool.release(holdings.pop(rng.randrange(len(holdings))))
            continue
        prefixes = [bytes([rng.randrange(3), depth]) for depth in range(rng.randint(1, 4))]
        held, shared = {b for blocks in holdings for b in blocks}, pool.lookup(prefixes)
        assert [contents[block] for block in shared] == prefixes[: len(shared)]
        blocks = pool.acquire(len(prefixes) - len(shared), shared)
        if blocks is None:
            assert len(held | set(shared)) + len(prefixes) - len(shared) > pool.capacity
            continue
        for block, prefix in list(zip(blocks, prefixes, strict=True))[len(shared) :]:
            assert block not in held and block != SCRATCH_BLOCK
            contents[block] = prefix
            pool.publish(block, prefix)
        holdings.append(blocks)
    for blocks in holdings:
        pool.release(blocks)
    assert pool.free == pool.capacity


@pytest.mark.parametrize(("salts", "cached"), [("aaa", [0, 16, 16]), ("aba", [0, 0, 16])])
def test_requests_that_arrive_together_compute_their_prefix_once(salts, cached):
    limits = Limits(max_num_seqs=8, max_num_batched_tokens=512, max_logit_rows=8)
    capabilities = Capabilities(dtypes=("float32",), block_size=4)
    scheduler = Scheduler(limits, capabilities, num_blocks=64, vocab_size=6, prefix_caching=True)
    common = {"params": SamplingParams(), "max_tokens": 2, "stop_ids": set(), "seed": 0}
    sequences = [
        Sequence(prompt=Prompt([1] * 16 + [last], salt), **common)
        for last, salt in enumerate(salts)
    ]
    for sequence in sequences:
        scheduler.add(sequence)
    device = Device(limits, capabilities, 64)
    while step := scheduler.schedule():
        scheduler.update(step, device.run(step))
    assert [sequence.cached_tokens for sequence in sequences] == cached
