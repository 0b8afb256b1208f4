"""Static shapes at real sizes: which graph a step takes, and whose turn it is."""

import random
from collections import Counter

import pytest

from engine.contract import Bucket
from engine.sdk._batches import scratch_batch, smallest_bucket

from support.scheduling import add, complete, make_scheduler, steps_until_done


def bucket(sequences, query_len, context_len):
    return Bucket(
        sequences=sequences, query_len=query_len, context_len=context_len, logit_rows=sequences
    )


BUCKETS = (
    *(bucket(1, tokens, 1024) for tokens in (128, 512)),
    *(bucket(sequences, 1, 1024) for sequences in (1, 8, 32)),
    *(bucket(1, 512, 8192), bucket(1, 1, 8192), bucket(8, 1, 8192)),
    *(bucket(1, 64, 131072), bucket(1, 1, 131072)),
)
WIDE_AND_LONG = (*BUCKETS, bucket(8, 1, 131072), bucket(1, 2048, 131072))


def static_scheduler(buckets=BUCKETS, mixed=False):
    return make_scheduler(budget=2048, buckets=buckets, static_shapes=True, mixed_batches=mixed)


def run(scheduler, buckets=BUCKETS):
    """One step: the bucket that a worker takes for it, and its sequences."""
    complete(scheduler, step := scheduler.schedule())
    return smallest_bucket(buckets, step.batch), [chunk.sequence for chunk in step.chunks]


def decoding(scheduler, lengths):
    """Sequences that are past prompts of these lengths, each from a client of its own."""
    sequences = [
        add(scheduler, [client] * length, max_tokens=5000, client=client)[0]
        for client, length in enumerate(lengths, 1)
    ]
    while not all(sequence.output for sequence in sequences):
        run(scheduler)
    return sequences


@pytest.mark.parametrize(
    ("query_lens", "expected"),
    [([40], (1, 128, 1024)), ([1], (1, 1, 1024)), ([1] * 3, (8, 1, 1024)), ([200], (1, 512, 1024))],
)
def test_a_batch_takes_the_cheapest_bucket_and_not_that_of_fewest_tokens(query_lens, expected):
    buckets = (bucket(4, 1, 131072), bucket(1, 256, 131072), *BUCKETS)
    assert smallest_bucket(buckets, scratch_batch(query_lens, 16)) == bucket(*expected)


@pytest.mark.parametrize(
    ("length", "chunks"), [(40, [40]), (260, [260]), (600, [512, 88]), (2000, [512] * 3 + [464])]
)
def test_a_prompt_is_cut_for_cheap_graphs_though_a_huge_one_would_hold_it(length, chunks):
    scheduler, found = static_scheduler(WIDE_AND_LONG), []
    add(scheduler, [1] * length)
    while step := scheduler.schedule():
        found.append(len(step.batch.token_ids))
        complete(scheduler, step)
    assert found == chunks


def test_a_prompt_takes_a_huge_graph_if_the_cheap_ones_take_a_token_at_a_time():
    scheduler = static_scheduler((bucket(8, 1, 1024), bucket(1, 512, 131072)))
    assert steps_until_done(scheduler, add(scheduler, [1] * 1000)) == 2


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("long_is_decoding", [False, True])
def test_a_short_request_takes_turns_with_a_long_one(long_is_decoding, mixed):
    scheduler = static_scheduler(mixed=mixed)
    (long,) = add(scheduler, [1] * 9000, max_tokens=1000, client="long")
    while not (long.output if long_is_decoding else long.computed):
        run(scheduler)
    before = long.computed
    short = add(scheduler, [2] * 40, max_tokens=5, client="short")
    assert steps_until_done(scheduler, short) <= 11
    assert long.computed >= before + 4


def test_the_oldest_prompt_keeps_half_of_the_steps_however_many_follow():
    scheduler = static_scheduler()
    first, *others = (add(scheduler, [n] * 8192, client=n) for n in range(1, 17))
    assert steps_until_done(scheduler, first) <= 2 * 8192 // 512
    assert others[0][0].computed


@pytest.mark.parametrize("clients", ["aa", "ab"])
def test_a_prompt_is_not_computed_twice_at_once(clients):
    scheduler = static_scheduler()
    first, second = (add(scheduler, [1] * 4000, client=client)[0] for client in clients)
    assert steps_until_done(scheduler, [first, second]) == 9
    assert second.cached_tokens == 3984


def test_more_sequences_than_a_bucket_holds_advance_evenly_in_full_steps():
    scheduler = static_scheduler()
    decoding(scheduler, [10] * 48)
    turns = Counter(sequence for _ in range(30) for sequence in run(scheduler)[1])
    assert len(turns) == 48 and set(turns.values()) == {20}


def test_long_sequences_share_a_step_and_short_ones_keep_their_wide_bucket():
    scheduler = static_scheduler()
    decoding(scheduler, ([2000] + [10] * 8) * 8)
    assert Counter(run(scheduler)[0] for _ in range(30)) == {
        bucket(8, 1, 8192): 10,
        bucket(32, 1, 1024): 20,
    }


def test_contexts_that_differ_little_in_cost_share_a_step():
    buckets = (*(bucket(n, 1, c) for n in (1, 8) for c in (128, 512, 2048)), bucket(1, 512, 2048))
    scheduler = static_scheduler(buckets)
    sequences = decoding(scheduler, [20, 300, 1000])
    assert [set(run(scheduler)[1]) for _ in range(3)] == [set(sequences)] * 3


@pytest.mark.parametrize("seed", range(4))
def test_in_any_traffic_all_advance_and_no_short_sequence_runs_in_a_huge_graph(seed):
    rng, scheduler = random.Random(seed), static_scheduler(WIDE_AND_LONG, mixed=seed % 2 > 0)
    lengths = [rng.choice([10, 10, 10, 700, 3000, 9000]) for _ in range(24)]
    last_steps, contexts, step = {}, set(), 0
    while lengths or scheduler.running or scheduler.waiting:
        if lengths and (rng.random() < 0.3 or not scheduler.running):
            client = len(lengths)
            add(scheduler, [client] * lengths.pop(), max_tokens=rng.randint(2, 200), client=client)
        taken, sequences = run(scheduler, WIDE_AND_LONG)
        contexts.add(taken.context_len)
        lengths_now = [sequence.length for sequence in sequences]
        # A place that the long ones leave empty is free, so then a short one may come along.
        if taken.context_len > 8192 and min(lengths_now) < 8192:
            assert sum(length > 8192 for length in lengths_now) > 1
        step += 1
        last_steps |= dict.fromkeys(sequences, step)
        assert all(step - last_steps[sequence] <= 24 for sequence in scheduler.running)
    assert contexts == {1024, 8192, 131072}
