"""Random traffic against a stand-in for the device."""

import random
from collections import Counter, deque

import pytest

from engine import SamplingParams
from engine._speculation import SpeculativeConfig
from engine.contract import SCRATCH_BLOCK, Bucket, CachePlan, Capabilities, Feature
from engine.models.pooling.pooler import Pooler
from engine.runtime.pooling.inputs import PoolingInput
from engine.runtime.pooling.loop import pooling_request
from engine.scheduling.adapters import AdapterSlots
from engine.scheduling.blocks import BlockPool
from engine.scheduling.budget import Limits
from engine.scheduling.cache import CacheManager
from engine.scheduling.image_embeddings import ImageEmbeddings
from engine.scheduling.pooling import PoolingScheduler
from engine.scheduling.prerequisites import Prerequisites
from engine.scheduling.prompt import Prompt
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

from support.device import VOCAB, Device, mask_after, next_token
from support.prerequisites import Background, FakeAdapter, with_images

CONTEXT = 40


def random_capabilities(rng, static):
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
        static_shapes=rng.random() < 0.4 or static,
        mixed_batches=rng.random() < 0.5,
        features=frozenset([Feature.OVERLAP] if rng.random() < 0.6 else []),
    )


def random_sequence(rng, stems, priorities, make_prompt):
    prompt = rng.choice(stems)[: rng.randint(1, 24)] + rng.choices(
        range(VOCAB), k=rng.randint(0, 4)
    )
    params = SamplingParams(
        prompt_logprobs=0 if rng.random() < 0.25 else None,
        frequency_penalty=float(rng.random() < 0.15),
        bad_words=["masked"] * (rng.random() < 0.15),
    )
    return Sequence(
        prompt=make_prompt(prompt),
        client=rng.choice([0, 0, 0, 1, 2]),
        params=params,
        max_tokens=rng.randint(0, CONTEXT - len(prompt)),
        stop_ids={0} if rng.random() < 0.3 else set(),
        seed=0,
        priority=rng.choice(priorities),
        allowed=mask_after([]) if params.bad_words else None,
    )


class Extras:
    """The adapters and images that a kind of traffic has, if any."""

    def __init__(self, seed, kind, limits, capabilities, device):
        self._rng, self._kind = random.Random(seed), kind
        self.background = background = Background()
        device.adapters = background.slots
        self.max_loras, self._moves_rope = self._rng.randint(1, 3), self._rng.random() < 0.5
        self._longest_span = limits.longest_chunk(capabilities, CONTEXT, None)
        each = [ImageEmbeddings(ahead=self._rng.randint(1, 3))] if "images" in kind else []
        if "lora" in kind:
            each.append(AdapterSlots(self.max_loras, background.load, self._rng.choice([0, 5])))
        self.prerequisites = Prerequisites(*each) if each else None
        first = range(start := self._rng.randint(0, 5), start + self._rng.randint(1, 7))
        self._runs = first, range(first.stop + 1, first.stop + self._rng.randint(2, 9))
        self.failed = set()

    def prompt(self, tokens):
        rng, adapter, images = self._rng, None, None
        if "lora" in self._kind and rng.random() < 0.8:
            adapter = FakeAdapter(rng.choice([b"a", b"b", b"c", b"d"] * 4 + [b"bad"]))
        if "images" in self._kind and rng.random() < 0.8:
            runs, longest = self._runs, self._longest_span
            images = with_images(self.background, rng, tokens, runs, longest, self._moves_rope)
        return Prompt(tokens, "", images, adapter)

    def go_on(self, scheduler, steps):
        """Ends some work, and the sequences for which it has failed."""
        used = (step.batch.lora_slots for step in steps)
        slots = {slot for own in used if own is not None for slot in own.tolist()}
        self.background.slots_in_use = lambda: slots
        assert slots <= set(range(self.max_loras + 1))
        if self.background.is_busy and self._rng.random() < 0.5:
            self.background.finish(self._rng.randrange(9))
        while self.prerequisites and self.prerequisites.failures:
            self.failed.add(sequence := self.prerequisites.failures.pop()[0])
            scheduler.finish(sequence)

    def assert_only_bad_ones_failed(self):
        for sequence in self.failed:
            prompt = sequence.prompt
            assert FakeAdapter(b"bad") == prompt.adapter or b"bad" in prompt.image_starts.values()


def random_cache(rng, kind, block_size, token_budget):
    """At its smallest, a group holds one sequence's window and one chunk."""

    def blocks(window):
        least = -(-CONTEXT // block_size)
        if window:
            least = min(least, (window + token_budget - 2) // block_size + 2)
        return 1 + int(least * rng.choice([1, 1.5, 6]))

    windows = [None]
    if "windows" in kind:
        windows = rng.choice([[None], [None], []]) + rng.sample([1, 3, 4, 8, 17], rng.randint(1, 2))
    first, *others = map(blocks, windows)
    num_slots = rng.choice([3, 4, 8, 40]) if "state" in kind else 0
    return CachePlan(num_blocks=first, group_blocks=tuple(others), num_slots=num_slots), windows


def alone(sequence, long_rope_after):
    tokens = sequence.prompt.tokens.copy()
    for _ in range(sequence.max_tokens):
        tokens.append(next_token(tokens, len(tokens) > (long_rope_after or CONTEXT)))
        if tokens[-1] in sequence.stop_ids:
            break
    return tokens


def assert_full(step, scheduler, limits, capabilities):
    """A step is as full as it may be: what it leaves out lacks room, or waits for its prefix."""
    batch, size, pool = step.batch, capabilities.block_size, scheduler.cache.groups[0].pool
    if (
        capabilities.static_shapes
        or not capabilities.mixed_batches
        or len(batch.token_ids) == limits.max_num_batched_tokens
        or len(batch.logit_rows) == limits.max_logit_rows
        or pool.free * size < CONTEXT
    ):
        return
    for left_out in set(scheduler.running) - {chunk.sequence for chunk in step.chunks}:
        assert left_out.length - left_out.prompt_len >= left_out.max_tokens
    filled = {b for c in step.chunks for b in c.sequence.tables[0][max(0, c.start - 1) // size :]}
    sharing = sum(
        not filled.isdisjoint(
            pool.lookup(s.block_hash(block, size) for block in range(s.length // size))
        )
        for s in scheduler.waiting
    )
    assert sharing >= min(len(scheduler.waiting), limits.max_num_seqs - len(scheduler.running))


def assert_held(cache, device, sequences, steps):
    """Sequences hold all that steps in flight use, and nothing is held by nobody."""
    size, admitted = device.capabilities.block_size, [s for s in sequences if s.tables]
    for index, group in enumerate(cache.groups):
        held = {block for sequence in admitted for block in sequence.tables[index]}
        assert len(held - {SCRATCH_BLOCK}) + group.pool.free == group.pool.capacity
        for step in steps:
            tables = step.batch.for_group(index).block_tables
            for chunk, table in zip(step.chunks, tables, strict=True):
                used = slice(device.first_read(index, chunk.start) // size, -(-chunk.end // size))
                assert list(chunk.sequence.tables[index][used]) == list(table[used]), "freed early"
    if cache.slots:
        held = {sequence.write_slot for sequence in admitted}
        held.update(*(step.batch.read_slots for step in steps))
        held.update(*(step.batch.write_slots for step in steps))
        assert len(held) + cache.slots.pool.free == cache.slots.pool.capacity


def assert_all_advance(step, scheduler, limits, capabilities, passed_over):
    """A sequence that has a block for its next token waits for one round of the others at most.

    A round has a step for each running sequence, one for the queue and one in flight. The oldest
    prompt may take every other step, and so may the other kind of step where the two do not mix.
    """
    in_step = {chunk.sequence for chunk in step.chunks}
    for sequence in scheduler.running:
        excused = sequence in in_step or sequence.allocated <= sequence.computed
        passed_over[sequence] = 0 if excused else passed_over[sequence] + 1
    most = (limits.max_num_seqs + 2) * (2 if capabilities.mixed_batches else 4)
    assert max(passed_over.values()) <= most, "a running sequence is starved"


def run_traffic(seed, kind):
    rng = random.Random(seed)
    capabilities = random_capabilities(rng, static="static" in kind)
    limits = Limits(
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([1, 5, 16, 64]),
        max_logit_rows=rng.choice([2, 8, 64]),
    )
    size = capabilities.block_size
    plan, windows = random_cache(rng, kind, size, limits.max_num_batched_tokens)
    cache = CacheManager(plan, size, windows, prefix_caching=seed % 4 > 0)
    speculates = seed % 3 == 0 and not plan.num_slots
    long_rope_after = rng.randint(4, 30) if "longrope" in kind else None
    device = Device(limits, capabilities, plan, windows, CONTEXT)
    extras = Extras(seed, kind, limits, capabilities, device)
    scheduler = Scheduler(
        limits,
        capabilities,
        cache,
        vocab_size=VOCAB,
        speculation=SpeculativeConfig(prompt_lookup_min=1) if speculates else None,
        long_rope_after=long_rope_after,
        prerequisites=extras.prerequisites,
    )
    stems = [rng.choices(range(VOCAB), k=24) for _ in range(2)]
    priorities = [-1, 0, 0, 3] if "priority" in kind else [0]
    sequences = [random_sequence(rng, stems, priorities, extras.prompt) for _ in range(14)]
    arrivals, in_flight, aborted = deque(sequences), deque(), set()
    accepted_drafts, late_samplings, passed_over = 0, 0, Counter()
    scored = {sequence: [] for sequence in sequences}

    for _ in range(5000):
        while arrivals and rng.random() < 0.4:
            scheduler.add(arrivals.popleft())
        if (live := [*scheduler.running, *scheduler.waiting]) and rng.random() < 0.02:
            aborted.add(victim := rng.choice(live))
            scheduler.finish(victim)
        extras.go_on(scheduler, [step for step, _ in in_flight])
        preemptions = scheduler.preemptions
        if (not in_flight or rng.random() < 0.8) and (step := scheduler.schedule()):
            in_flight.append((step, device.run(step)))
            if kind == "plain" and scheduler.preemptions == preemptions:
                assert_full(step, scheduler, limits, capabilities)
            if capabilities.static_shapes:
                assert_all_advance(step, scheduler, limits, capabilities, passed_over)
            assert len(in_flight) <= 1 + (Feature.OVERLAP in capabilities.features)
        elif in_flight:
            step, result = in_flight.popleft()
            assert all(chunk.sequence.tables for chunk in step.chunks), "freed while being written"
            for progress in scheduler.update(step, result):
                accepted_drafts += len(progress.token_rows[1:])
                scored[progress.sequence] += [result.token_ids[r] for r in progress.prompt_rows]
                if progress.sequence.params.bad_words:
                    progress.sequence.allowed = mask_after(progress.sequence.output)
            if in_flight and (late := in_flight[0][0]).sampling is None:
                in_flight[0] = late, device.sample(scheduler.late_sampling(late))
                late_samplings += 1
        elif not arrivals and not (extras.prerequisites and scheduler.waiting):
            break
        assert_held(cache, device, sequences, [step for step, _ in in_flight])
        assert scheduler.running == sorted(scheduler.running, key=lambda s: s.priority)

    assert all(sequence.finish_reason for sequence in sequences), "a request never ended"
    assert cache.usage == 0, "a block or a slot leaked"
    extras.assert_only_bad_ones_failed()
    for sequence in set(sequences) - aborted - extras.failed:
        assert sequence.prompt.tokens + sequence.output == alone(sequence, long_rope_after)
        wants_scores = sequence.params.prompt_logprobs is not None
        assert scored[sequence] == (sequence.prompt.tokens[1:] if wants_scores else [])
    cache_hits = sum(sequence.cached_tokens or 0 for sequence in sequences)
    return scheduler.preemptions, cache_hits, late_samplings, accepted_drafts or "state" in kind


@pytest.mark.parametrize(
    ("kind", "first_seed"),
    [
        *(("plain", seed) for seed in range(0, 400, 50)),
        *(("windows", seed) for seed in (0, 50)),
        *(("state", seed) for seed in (0, 50)),
        ("static", 400),
        ("longrope", 0),
        ("priority", 450),
        ("priority, windows, state, longrope", 500),
        ("windows, longrope", 100),
        ("windows, state, longrope", 150),
        ("lora", 550),
        ("images", 600),
        pytest.param("images, static", 650, marks=pytest.mark.slow),
        pytest.param(
            "images, lora, priority, windows, state, longrope", 700, marks=pytest.mark.slow
        ),
    ],
)
def test_any_traffic_gives_each_request_its_own_tokens(kind, first_seed):
    outcomes = [run_traffic(seed, kind) for seed in range(first_seed, first_seed + 50)]
    assert all(map(sum, zip(*outcomes, strict=True))), "the traffic no longer reaches these paths"


def run_pooling(seed, kind):
    rng, whole = random.Random(seed), "last" not in kind
    capabilities = random_capabilities(rng, static=False)
    limits = Limits(
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([16, 64]),
        max_logit_rows=rng.choice([16, 64] if "mean" in kind else [2, 16]),
    )
    mode = "mean" if "mean" in kind else "cls" if "cls" in kind else "lasttoken"
    pooler = Pooler(task="embed", size=1, modes=(mode,), bidirectional=whole)
    most = limits.longest_chunk(capabilities, CONTEXT, None if "mean" in kind else 2)
    size = capabilities.block_size
    plan, windows = random_cache(rng, kind, size, limits.max_num_batched_tokens)
    cache = CacheManager(plan, size, windows, prefix_caching=not whole)
    device = Device(limits, capabilities, plan, windows, CONTEXT)
    extras, device.is_encoder = Extras(seed, kind, limits, capabilities, device), whole
    scheduler = PoolingScheduler(
        limits, capabilities, cache, bidirectional=whole, prerequisites=extras.prerequisites
    )
    stem, sequences = rng.choices(range(VOCAB), k=CONTEXT), []
    for _ in range(20):
        shared = rng.randrange(min(most, CONTEXT) if whole else CONTEXT)
        tokens = [*stem[:shared], rng.randrange(2)]
        request = pooling_request("", pooler, PoolingInput(tokens), extras.prompt(tokens), 0)
        sequences.append(sequence := request.choices[0].sequence)
        sequence.client = rng.randrange(3)
    arrivals, in_flight, aborted, pooled, overlaps = deque(sequences), deque(), set(), {}, 0
    for _ in range(5000):
        while arrivals and rng.random() < 0.7:
            scheduler.add(arrivals.popleft())
        if (live := [*scheduler.running, *scheduler.waiting]) and rng.random() < 0.03:
            aborted.add(victim := rng.choice(live))
            scheduler.finish(victim)
        extras.go_on(scheduler, [step for step, _ in in_flight])
        if step := scheduler.schedule():
            device.forward(step)
            in_flight.append((step, device.unsampled))
            device.unsampled, overlaps = None, overlaps + (len(in_flight) == 2)
            if whole:
                ends = [chunk.end for chunk in step.chunks for _ in range(chunk.end)]
                assert step.batch.attention_ends.tolist() == ends
        elif in_flight:
            step, rows = in_flight.popleft()
            for index, sequence in scheduler.update_pooled(step):
                assert sequence not in pooled and step.chunks[index].sequence is sequence
                pooled[sequence] = [seen for chunk, seen, _ in rows if chunk.sequence is sequence]
        elif not arrivals and not scheduler.waiting:
            break
        assert_held(cache, device, sequences, [step for step, _ in in_flight])

    assert cache.usage == 0, "a block or a slot leaked"
    assert pooled.keys() == set(sequences) - aborted - extras.failed
    extras.assert_only_bad_ones_failed()
    for sequence, rows in pooled.items():
        tokens = tuple(sequence.prompt.tokens)
        assert rows == [tokens[: row + 1] for row in pooler.rows(len(tokens))]
    return overlaps, whole or sum(sequence.cached_tokens or 0 for sequence in sequences)


@pytest.mark.parametrize("kind", ["mean", "cls, lora", "last, lora", "last, windows, state"])
def test_any_traffic_pools_each_input_once_from_its_own_rows(kind):
    outcomes = [run_pooling(seed, kind) for seed in range(25)]
    assert all(map(sum, zip(*outcomes, strict=True))), "the traffic no longer reaches these paths"


@pytest.mark.parametrize("seed", range(10))
def test_the_pool_never_hands_out_a_held_block(seed):
    rng, pool, holdings, contents = random.Random(seed), BlockPool(12), [], {}
    for _ in range(400):
        if holdings and rng.random() < 0.45:
            blocks = holdings.pop(rng.randrange(len(holdings)))
            pool.release(blocks, evict_first=rng.random() < 0.3)
            pool.uncache(bytes([rng.randrange(9), rng.randrange(4)]))
            continue
        prefixes = [bytes([rng.randrange(3), depth]) for depth in range(rng.randint(1, 4))]
        held, shared = {b for blocks in holdings for b in blocks}, pool.lookup(prefixes)
        assert [contents[block] for block in shared] == prefixes[: len(shared)]
        new = len(prefixes) - len(shared)
        fits = pool.needed(new, shared) <= pool.free
        assert fits == (len(held | set(shared)) + new <= pool.capacity)
        if not fits:
            continue
        blocks = pool.acquire(new, shared)
        for block, prefix in list(zip(blocks, prefixes, strict=True))[len(shared) :]:
            assert block not in held and block != SCRATCH_BLOCK
            contents[block] = prefix
            pool.cache(block, prefix)
        holdings.append(blocks)
    for blocks in holdings:
        pool.release(blocks)
    assert pool.free == pool.capacity


@pytest.mark.parametrize(("salts", "cached"), [("aaa", [0, 16, 16]), ("aba", [0, 0, 16])])
def test_requests_that_arrive_together_compute_their_prefix_once(salts, cached):
    limits = Limits(max_num_seqs=8, max_num_batched_tokens=512, max_logit_rows=8)
    capabilities = Capabilities(dtypes=("float32",), block_size=4)
    plan = CachePlan(num_blocks=64)
    scheduler = Scheduler(
        limits, capabilities, CacheManager(plan, 4, prefix_caching=True), vocab_size=6
    )
    common = {"params": SamplingParams(), "max_tokens": 2, "stop_ids": set(), "seed": 0}
    sequences = [
        Sequence(prompt=Prompt([1] * 16 + [last], salt), **common)
        for last, salt in enumerate(salts)
    ]
    for sequence in sequences:
        scheduler.add(sequence)
    device = Device(limits, capabilities, plan, [None], CONTEXT)
    while step := scheduler.schedule():
        scheduler.update(step, device.run(step))
    assert [sequence.cached_tokens for sequence in sequences] == cached
